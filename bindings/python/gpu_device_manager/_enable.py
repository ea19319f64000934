"""Turning the package on, here and in every Python that this process starts.

The choice travels in the environment. At a child's start, gpu_device_manager.pth calls `inherit`.
"""

import atexit
import ctypes
import os
import site
import sys

from . import _frameworks, _native

_VARIABLE = "GPU_DEVICE_MANAGER_PARTS"

_enabled: set[str] = set()


def _take_products() -> None:
    if _native.is_cublas_loaded():
        raise _native.Error(
            "it is too late for the products, as cuBLAS is loaded: call enable() before "
            "importing PyTorch, or start with `python -m gpu_device_manager`"
        )
    # Libraries that are loaded from now on find its cuBLAS functions before NVIDIA's.
    ctypes.CDLL(_native.__file__, os.RTLD_GLOBAL | os.RTLD_NOLOAD)
    _native.alias_cublas_of_setting()
    _frameworks.reach_jax()


def before_opening_a_device() -> None:
    """Opening one loads cuBLAS."""
    if "products" in _enabled:
        _frameworks.keep_jax_in_reach()


def _print_table(otherwise: str | None) -> None:
    if text := _native.report() or otherwise:
        print(f"gpu_device_manager, in process {os.getpid()}:\n{text}", file=sys.stderr)


def report_at_exit(otherwise: str | None = None) -> None:
    """Prints the table of this process's products, or `otherwise` if it has had none."""
    _native.start_report()
    atexit.unregister(_print_table)
    atexit.register(_print_table, otherwise)


_PARTS = {
    "products": _take_products,
    "memory": _frameworks.ask_for_expandable_segments,
    "limit": _frameworks.pass_on_the_limit,
    "report": report_at_exit,
}


def _reach_children() -> None:
    os.environ[_VARIABLE] = ",".join(sorted(_enabled))
    package = os.path.dirname(__file__)
    if os.path.dirname(package) not in [*site.getsitepackages(), site.getusersitepackages()]:
        folder = os.path.join(package, "_site")
        others = os.environ.get("PYTHONPATH", "")
        if folder not in others.split(os.pathsep):
            os.environ["PYTHONPATH"] = folder + os.pathsep + others if others else folder


def turn_on(**parts: bool) -> None:
    """Starts each part that is asked for and is not on yet."""
    for name, start in _PARTS.items():
        if parts.get(name) and name not in _enabled:
            start()
            _enabled.add(name)
    _reach_children()


def inherit() -> None:
    """Turns on what the parent has."""
    names = os.environ.get(_VARIABLE, "").lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in _PARTS]:
        raise _native.Error(f"{_VARIABLE} has {unknown[0]!r}, which is none of {', '.join(_PARTS)}")
    if names:
        turn_on(**dict.fromkeys(names, True))


def enable(*, products: bool = True, memory: bool = False) -> None:
    """Gives PyTorch, CuPy and JAX split SGEMM. Call it before importing them.

    `memory` asks PyTorch for its expandable segments, unless its allocator is configured already.
    Python processes that are started from now on get the same.

    Raises `Error` if it is too late. Calling it again is fine, and turns nothing off.
    """
    turn_on(products=products, memory=memory, limit=True)
