"""Compiles the crate's CUDA sources as the library does at run time. Needs no GPU.

Usage: compile_kernels.py PATH_OF_LIBNVRTC
"""

import ctypes
import re
import sys
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).resolve().parent.parent / "src"


def find(pattern: str, path: Path) -> list[Any]:
    found = re.findall(pattern, path.read_text(encoding="utf-8"))
    if not found:
        sys.exit(f"nothing in {path} matches {pattern}")
    return found


def split_program() -> tuple[bytes, list[str]]:
    """Reads the order of the files and the options from the Rust code that uses them."""
    folder = SOURCES / "backend/gpu/blas/split"
    files = find(r'include_str!\("(\w+\.cu)"\)', folder / "mod.rs")
    [(value, shift)] = find(r"const SHARED_BYTES: u32 = (\d+) << (\d+);", folder / "plan.rs")
    [options] = find(r"(?s)let options = \[(.*?)\];", folder / "mod.rs")
    options = options.format(SHARED_BYTES=int(value) << int(shift))
    source = b"".join((folder / file).read_bytes() for file in files)
    return source, re.findall(r'"(-[^"]+)"', options)


def compiles(nvrtc: ctypes.CDLL, name: str, source: bytes, options: list[str]) -> bool:
    """A warning counts as a failure, since the library would log it in every user's program."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    if code := nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"source.cu", 0, None, None):
        sys.exit(f"nvrtcCreateProgram failed with code {code}")
    texts = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    code = nvrtc.nvrtcCompileProgram(program, len(texts), texts)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    passed = code == 0 and not log.value
    print(name, *options, "ok" if passed else f"FAILED (code {code})\n{log.value.decode()}")
    return passed


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    nvrtc = ctypes.CDLL(sys.argv[1])
    epilogue = (SOURCES / "backend/gpu/blas/epilogue.cu").read_bytes()
    # The library names the device's own architecture; 7.5 is the oldest that CUDA 13 knows.
    results = [
        compiles(nvrtc, "epilogue", epilogue, [f"-arch=sm_{architecture}", f"-D{element}"])
        for architecture in (75, 90)
        for element in ("F16", "BF16", "F32", "F64")
    ]
    copy = (SOURCES / "backend/gpu/copy.cu").read_bytes()
    results.append(compiles(nvrtc, "copy", copy, ["-arch=sm_75"]))
    results.append(compiles(nvrtc, "split", *split_program()))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
