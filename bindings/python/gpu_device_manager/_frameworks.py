"""What we ask of PyTorch, CuPy and JAX, through their own settings. This imports none."""

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from . import _imports, _native

_ALLOCATOR_SETTINGS = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
)
# By the major version of CUDA, the package from which JAX's plugin loads cuBLAS.
_CUBLAS_PACKAGES = {13: "nvidia.cu13", 12: "nvidia.cublas"}


def _is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def ask_for_expandable_segments() -> None:
    """Waits for PyTorch's import, as a script may configure the allocator itself before that."""

    def configure() -> None:
        if not any(map(_is_set, _ALLOCATOR_SETTINGS)):
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"

    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        raise _native.Error(
            "it is too late for the memory, as PyTorch has started CUDA: call enable() first, "
            "or start with `python -m gpu_device_manager --memory`"
        )
    _imports.around("torch", before=configure)


def _limit() -> int | None:
    # The library reads all its settings at once, which must not happen before it has to.
    return _native.memory_limit() if _is_set("GPU_MANAGER_MEMORY_LIMIT") else None


def _limit_torch(torch: Any) -> None:
    def cap() -> None:
        if limit := _limit():
            for device in range(torch.cuda.device_count()):
                total = torch.cuda.get_device_properties(device).total_memory
                torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)

    # This runs when PyTorch starts CUDA. Starting it now would keep the script from forking.
    torch.cuda._lazy_call(cap)


def _limit_cupy() -> None:
    if (limit := _limit()) and not _is_set("CUPY_GPU_MEMORY_LIMIT"):
        os.environ["CUPY_GPU_MEMORY_LIMIT"] = str(limit)


def pass_on_the_limit() -> None:
    """Makes GPU_MANAGER_MEMORY_LIMIT cap each framework's own allocator."""
    _limit()
    _imports.around("torch", after=_limit_torch)
    _imports.around("cupy", before=_limit_cupy)


def _find(name: str) -> ModuleSpec | None:
    return importlib.util.find_spec(name.partition(".")[0]) and importlib.util.find_spec(name)


def _plugin(major: int) -> str:
    return f"jax_plugins.xla_cuda{major}"


def _cublas_from_pip(major: int) -> str | None:
    spec = _find(_CUBLAS_PACKAGES[major])
    folders = spec.submodule_search_locations if spec else None
    files = (os.path.join(folder, "lib", f"libcublas.so.{major}") for folder in folders or [])
    return next(filter(os.path.exists, files), None)


def _alias_cublas(major: int) -> None:
    _native.alias_cublas_for_jax(_cublas_from_pip(major))


def reach_jax() -> None:
    """XLA finds cuBLAS with dlsym. Until something needs cuBLAS, it gets no alias."""
    for major in _CUBLAS_PACKAGES:
        _imports.around(_plugin(major), before=functools.partial(_alias_cublas, major))


@functools.cache
def keep_jax_in_reach() -> None:
    """For a call that loads cuBLAS, after which it would be too late for the aliases."""
    for major in _CUBLAS_PACKAGES:
        if _native.is_cublas_loaded():
            return
        if _find(_plugin(major)) and (file := _cublas_from_pip(major)):
            _native.alias_cublas_ahead(file)


def refuse_capture(call: str) -> None:
    """For a call that waits for the device, which would break the framework's capture."""
    torch = sys.modules.get("torch")
    cupy = sys.modules.get("cupy")
    in_torch = torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    in_cupy = cupy and _native.backend() != "host" and cupy.cuda.get_current_stream().is_capturing()
    if in_torch or in_cupy:
        raise _native.Error(f"{call} waits for the GPU, so it cannot be called in a capture")
