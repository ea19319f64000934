"""Memory for PyTorch. `src/torch/` has the hooks."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from . import _native

_METRICS = (
    *("allocation", "segment", "active", "inactive_split"),
    *(
        "allocated_bytes",
        "reserved_bytes",
        "active_bytes",
        "inactive_split_bytes",
        "requested_bytes",
    ),
)
_COUNTS = (
    *("num_alloc_retries", "num_ooms", "num_oom_rejections", "max_split_size"),
    *("num_sync_all_streams", "num_device_alloc", "num_device_free"),
)


def _stat(current: int = 0, peak: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": 0, "freed": 0}


def _memory_stats(device: int) -> dict[str, Any]:
    """PyTorch's table. What we do not count is zero, as it is with its cudaMallocAsync backend."""
    in_use, reserved = _native.usage(device)
    table: dict[str, Any] = {
        metric: {pool: _stat() for pool in ("all", "small_pool", "large_pool")}
        for metric in _METRICS
    }
    for metric in ("allocated_bytes", "active_bytes", "requested_bytes"):
        table[metric]["all"] = _stat(*in_use)
    table["reserved_bytes"]["all"] = _stat(*reserved)
    oversize = {"oversize_allocations": _stat(), "oversize_segments": _stat()}
    return table | oversize | dict.fromkeys(_COUNTS, 0)


def _refusal(what: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*_arguments: object, **_options: object) -> NoReturn:
        raise _native.Error(
            f"{what} needs PyTorch's own allocator: {remedy}, or keep that allocator with "
            "`python -m gpu_device_manager --no-memory` or `enable(memory=False)`"
        )

    return refuse


def _refuse_the_rest(torch: Any) -> None:
    """With a pluggable allocator, these would fail without a remedy, or do nothing."""
    native = torch._C
    native._cuda_checkPoolLiveAllocations = native._cuda_getCheckpointState = _refusal(
        "torch.compile with CUDA graphs", 'use mode="default" or "max-autotune-no-cudagraphs"'
    )
    native._cuda_setMemoryFraction = native._cuda_getMemoryFraction = _refusal(
        "a fraction of the memory", "set GPU_MANAGER_MEMORY_LIMIT"
    )
    native._cuda_memorySnapshot = native._cuda_record_memory_history = _refusal(
        "a snapshot or history of the memory", "use torch.cuda.memory_stats"
    )
    torch.UntypedStorage._share_cuda_ = torch.UntypedStorage._new_shared_cuda = _refusal(
        "sharing a CUDA tensor between processes", "send it as a CPU tensor"
    )
    torch.cuda.MemPool.__init__ = _refusal("torch.cuda.MemPool", "do without it")


def install(torch: Any) -> None:
    if torch.version.cuda is None:
        warnings.warn("gpu_device_manager does nothing for a PyTorch without CUDA", stacklevel=1)
        return
    if torch.cuda.is_initialized():
        raise _native.Error(
            "it is too late for the memory, as PyTorch has started CUDA: call enable() first, "
            "or start with `python -m gpu_device_manager`"
        )
    hooks = dict(_native.TORCH_HOOKS)
    allocator = torch._C._cuda_customAllocator(hooks.pop("alloc"), hooks.pop("free"))
    for setter, hook in hooks.items():
        getattr(allocator, setter)(hook)
    torch._C._cuda_changeCurrentAllocator(allocator)
    _native.install_torch(torch._C.__file__)
    # The C++ structure of statistics changes between releases, and this table does not.
    torch._C._cuda_memoryStats = torch._C._accelerator_getDeviceStats = _memory_stats
    _refuse_the_rest(torch)
