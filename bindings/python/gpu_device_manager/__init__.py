"""Faster FP32 products for PyTorch, CuPy and JAX, and `matmul` for any array."""

import json
import os
from collections.abc import Callable
from typing import Any, Literal, Protocol

from . import _enable, _frameworks, _native
from ._enable import enable
from ._native import Array, Error, __version__

__all__ = ["Array", "Error", "__version__", "backend", "enable", "matmul", "stats", "trim"]

# DLPack's device types that have streams: CUDA, ROCm and CUDA's managed memory.
_WITH_STREAMS = (2, 10, 13)

# Only a wheel from `build-wheel` has this folder.
_native.use_kernels(os.path.join(os.path.dirname(os.path.abspath(__file__)), "kernels"))


class _SupportsDLPack(Protocol):
    @property
    def __dlpack__(self) -> Callable[..., object]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


def _capsule(array: _SupportsDLPack) -> object:
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"an operand must have __dlpack__, which {type(array).__name__} lacks")
    if hasattr(array, "resolve_neg"):
        # PyTorch negates lazily, and its __dlpack__ leaves the sign out.
        array = array.resolve_neg()
    kind, device = array.__dlpack_device__()
    stream = _native.raw_stream(device) if kind in _WITH_STREAMS and backend() != "host" else None
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # This is how DLPack finds a producer from before its version 1.
        return array.__dlpack__(stream=stream)


def matmul(
    a: _SupportsDLPack,
    b: _SupportsDLPack,
    *,
    precision: Literal["full", "split", "tf32"] | None = None,
) -> Array:
    """Gives `a @ b` by NumPy's rules, on the operands' device, and waits for it without the GIL.

    `precision` is for float32. Without it, GPU_MANAGER_SGEMM decides, and else it is "full".
    """
    _frameworks.refuse_capture("matmul")
    _enable.before_opening_a_device()
    return _native.matmul(_capsule(a), _capsule(b), precision)


def backend() -> str:
    """The backend in use: "cuda", "hip", or "host" where there is no GPU."""
    return _native.backend()


def stats(device: int = 0) -> dict[str, Any]:
    """A device's statistics, such as "in_use" and "peak_reserved" in bytes.

    They cover the products' scratch memory and `matmul`, and not a framework's own memory.
    "split_products" counts the process's calls of cuBLAS that were computed in split precision.
    """
    _enable.before_opening_a_device()
    return {**json.loads(_native.stats(device)), "split_products": _native.split_products()}


def trim(device: int = 0) -> None:
    """Gives back the memory that `matmul` and the products keep for their next calls."""
    _frameworks.refuse_capture("trim")
    _enable.before_opening_a_device()
    _native.trim(device)
