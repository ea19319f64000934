"""The launcher and `enable`, with no GPU. `gpu/` tests what they give PyTorch and CuPy."""

import os
import py_compile
import shutil
import subprocess
import sys
import zipapp
from pathlib import Path

import pytest

import gpu_device_manager as gdm

# Stands in for PyTorch: it shows the settings that it was given.
TORCH = """
import os, types
settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF")
cuda = types.SimpleNamespace(
    is_initialized=lambda: "STARTED" in os.environ,
    _lazy_call=lambda call: call(),
    device_count=lambda: 2,
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=4**device << 30),
    set_per_process_memory_fraction=print,
)
"""
SHOW = """
import ctypes, torch
def show():
    print(hasattr(ctypes.CDLL(None), "cublasSgemm_v2"), torch.settings, flush=True)
"""
EXPANDABLE = "expandable_segments:True"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The tests themselves may run under the launcher."""
    for name in ("GPU_DEVICE_MANAGER_PARTS", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    Path("torch.py").write_text(TORCH)


def python(*arguments, program=sys.executable):
    return subprocess.run([program, *arguments], capture_output=True, encoding="utf-8", check=False)


def launch(*arguments, program=sys.executable):
    return python("-m", "gpu_device_manager", *arguments, program=program)


@pytest.mark.parametrize(
    "program",
    [
        ["my work/train.py"],
        ["my work/train.pyc"],
        ["my work"],
        ["work.pyz"],
        ["-m", "train"],
        ["-m", "my work"],
    ],
)
def test_a_program_runs_as_under_python_to_its_very_end(program):
    source = """
import atexit, pickle, sys, threading
class Model: pass
def save():
    print(pickle.dumps(Model()), sys.argv, sys.path[:2], flush=True)
print(__name__, __file__, __package__, __spec__ and __spec__.name, __builtins__.__name__)
atexit.register(save)
threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()
sys.exit(3)
"""
    Path("my work").mkdir()
    for file in ("train.py", "my work/train.py", "my work/__main__.py"):
        Path(file).write_text(source)
    py_compile.compile("train.py", "my work/train.pyc")
    zipapp.create_archive("my work", "work.pyz")
    arguments = [*program, "--no-memory", "-h", "--", "a b"]
    ours, plain = launch(*arguments), python(*arguments)
    assert plain.stdout.count("Model") == 2
    assert (ours.returncode, ours.stdout, ours.stderr) == (3, plain.stdout, "")


CHILDREN = """
def start_children():
    import joblib, multiprocessing, subprocess, sys
    for method in ("spawn", "forkserver", "fork"):
        child = multiprocessing.get_context(method).Process(target=show)
        child.start()
        child.join()
    # This is also how Lightning starts its ranks.
    subprocess.run([sys.executable, "-c", "import shown; shown.show()"], check=True)
    joblib.Parallel(2)([joblib.delayed(show)()])
"""


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "True None"),
        (["--no-memory"], "True None"),
        (["--memory"], f"True {EXPANDABLE}"),
        (["--no-products", "--memory"], f"False {EXPANDABLE}"),
    ],
)
def test_every_kind_of_child_gets_what_its_parent_has(options, expected):
    Path("shown.py").write_text(SHOW + CHILDREN)
    Path("train.py").write_text("""import shown
if __name__ == "__main__":
    shown.show(), shown.start_children()
""")
    ran = launch(*options, "train.py")
    assert ran.stdout.splitlines() == 6 * [expected], ran.stderr


def test_children_follow_an_enable_under_the_main_guard():
    Path("shown.py").write_text(SHOW + CHILDREN)
    Path("train.py").write_text("""
if __name__ == "__main__":
    import gpu_device_manager
    gpu_device_manager.enable()
    import shown
    shown.start_children()
""")
    ran = python("train.py")
    assert ran.stdout.splitlines() == 5 * ["True None"], ran.stderr


def test_children_find_a_package_that_lies_outside_site_packages(monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    shutil.copytree(Path(gdm.__file__).parent, "target/gpu_device_manager")
    Path("target/sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("target"))
    Path("shown.py").write_text(SHOW)
    Path("train.py").write_text("""import subprocess, sys
subprocess.run([sys.executable, "-c", "import shown; shown.show()"], check=True)
""")
    ran = launch("train.py", program="bare/bin/python")
    assert sorted(ran.stdout.splitlines()) == ["True None", "theirs", "theirs"], ran.stderr


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("", "False None"),
        ("gdm.enable(); gdm.enable(products=False)", "True None"),
        ("gdm.enable(); gdm.enable(memory=True)", f"True {EXPANDABLE}"),
        ("gdm.enable(memory=True); importlib.util.find_spec('torch')", f"True {EXPANDABLE}"),
        ("gdm.enable(memory=True); os.environ['PYTORCH_ALLOC_CONF'] = 'a:b'", "True None"),
        (
            "gdm.enable(memory=True); os.environ.setdefault('PYTORCH_CUDA_ALLOC_CONF', 'a:b')",
            "True a:b",
        ),
        ("os.environ['PYTORCH_ALLOC_CONF'] = ' '; gdm.enable(memory=True)", f"True {EXPANDABLE}"),
        ("gdm.enable(memory=True); assert 'torch' not in sys.modules", f"True {EXPANDABLE}"),
    ],
)
def test_enabling_and_configuring_in_any_order(program, expected):
    start = "import importlib.util, os, sys, gpu_device_manager as gdm"
    ran = python("-c", f"{start}\n{program}\n{SHOW}show()")
    assert (ran.stdout, ran.stderr) == (f"{expected}\n", "")


def test_the_limit_caps_each_framework(monkeypatch):
    Path("cupy.py").write_text("import os; print(os.environ['CUPY_GPU_MEMORY_LIMIT'])")
    Path("train.py").write_text("import torch, cupy")
    monkeypatch.setenv("GPU_MANAGER_MEMORY_LIMIT", "2 GiB")
    assert launch("train.py").stdout == f"1.0 0\n0.5 1\n{2 << 30}\n"
    monkeypatch.setenv("GPU_MANAGER_MEMORY_LIMIT", "0.8")
    ran = launch("train.py")
    assert ran.returncode == 2 and "GPU_MANAGER_MEMORY_LIMIT" in ran.stderr


def build_cublas(file="cublas.so", soname="libcublas.so.13"):
    source = b"int cublasSgemm_v2() { return 7; } int cublasOther() { return 8; }"
    command = ["cc", "-shared", f"-Wl,-soname,{soname}", "-xc", "-o", file, "-"]
    subprocess.run(command, input=source, check=True)


def install_jax(major=13, package="nvidia/cu13"):
    """Stands in for JAX's plugin: it loads pip's cuBLAS by its path, and XLA then searches it by name."""
    Path(package, "lib").mkdir(parents=True)
    Path("nvidia/__init__.py").touch()
    for name in (f"libcublas.so.{major}", f"libcublasLt.so.{major}"):
        build_cublas(f"{package}/lib/{name}", name)
    file = os.path.abspath(f"{package}/lib/libcublas.so.{major}")
    Path("jax_plugins").mkdir()
    Path("jax_plugins/__init__.py").touch()
    Path(f"jax_plugins/xla_cuda{major}.py").write_text(f"""import ctypes
ctypes.CDLL({file!r})
cublas = ctypes.CDLL("libcublas.so.{major}")
print(cublas.cublasSgemm_v2(0, 0, 0, 3, 4, 5, *[0] * 8), cublas.cublasOther(), flush=True)
""")
    return file


@pytest.mark.parametrize(("major", "package"), [(12, "nvidia/cublas"), (13, "nvidia/cu13")])
def test_jax_reaches_us_and_so_does_a_child(major, package):
    install_jax(major, package)
    Path("train.py").write_text(f"""import subprocess, sys, jax_plugins.xla_cuda{major}
subprocess.run([sys.executable, "-c", "import jax_plugins.xla_cuda{major}"], check=True)
""")
    ran = launch("--report", "train.py")
    assert ran.stdout == "7 8\n7 8\n"
    assert ran.stderr.count("(4, 5) @ (5, 3)") == 2 and "WARN" not in ran.stderr


@pytest.mark.parametrize("call", ["stats()", "trim()", "matmul(np.ones(2), np.ones(2))"])
def test_jax_reaches_us_after_a_call_that_opens_a_device(call, monkeypatch):
    """The host backend loads no cuBLAS, so the script loads it where a GPU's would."""
    monkeypatch.setenv("GPU_MANAGER_BACKEND", "host")
    file = install_jax()
    Path("train.py").write_text(f"""import ctypes, numpy as np, gpu_device_manager as gdm
gdm.{call}
ctypes.CDLL({file!r})
import jax_plugins.xla_cuda13
""")
    ran = launch("--report", "train.py")
    assert ran.stdout == "7 8\n" and "(4, 5) @ (5, 3)" in ran.stderr
    assert "left to cuBLAS: cuBLAS is loaded already" not in ran.stderr


def test_a_program_that_does_not_start_jax_gets_no_cublas():
    install_jax()
    Path("train.py").write_text("print('cublas' in open('/proc/self/maps').read())")
    assert launch("train.py").stdout == "False\n"


def test_jax_after_another_user_of_cublas_needs_the_setting(monkeypatch):
    file = install_jax()
    Path("train.py").write_text(
        f"import ctypes; ctypes.CDLL({file!r}); import jax_plugins.xla_cuda13"
    )
    ran = launch("--report", "train.py")
    assert ran.stdout == "7 8\n" and "It saw no matrix product" in ran.stderr
    assert "JAX's products are left to cuBLAS: cuBLAS is loaded already" in ran.stderr
    monkeypatch.setenv("GPU_DEVICE_MANAGER_CUBLAS", file)
    ran = launch("--report", "train.py")
    assert ran.stdout == "7 8\n" and "(4, 5) @ (5, 3)" in ran.stderr and "WARN" not in ran.stderr
    monkeypatch.setenv("GPU_DEVICE_MANAGER_CUBLAS", "absent.so")
    ran = launch("train.py")
    assert ran.returncode == 2 and "GPU_DEVICE_MANAGER_CUBLAS: absent.so" in ran.stderr


def test_the_report_has_each_process_that_multiplied():
    build_cublas()
    Path("multiply.py").write_text("""import ctypes
ctypes.CDLL("./cublas.so")
for _ in range(2):
    ctypes.CDLL(None).cublasSgemm_v2(0, 0, 0, 3, 4, 5, *[0] * 8)
""")
    Path("train.py").write_text("""import subprocess, sys
subprocess.run([sys.executable, "multiply.py"], check=True)
subprocess.run([sys.executable, "-c", ""], check=True)
""")
    ran = launch("--report", "train.py")
    lines = [line for line in ran.stderr.splitlines() if "in process" not in line]
    assert lines == [
        "    Calls    Work  Products",
        "        2  100.0%  Left to cuBLAS: it is too small to gain",
        "        2  100.0%    (4, 5) @ (5, 3)",
        "It saw no matrix product. It does not see convolutions, or products in FP64.",
    ]
    assert launch("train.py").stderr == ""


@pytest.mark.parametrize(
    ("program", "part"),
    [
        ("ctypes.CDLL('./cublas.so'); gdm.enable()", "products"),
        ("import torch; os.environ['STARTED'] = ''; gdm.enable(memory=True)", "memory"),
    ],
)
def test_too_late_is_an_error(program, part):
    build_cublas()
    ran = python("-c", f"import ctypes, os, gpu_device_manager as gdm; {program}")
    assert f"Error: it is too late for the {part}" in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "name a program"),
        (["absent.py"], "no file 'absent.py'"),
        (["-m", "absent"], "no module 'absent'"),
        (["."], "no __main__.py"),
        (["--fast", "x"], "--fast"),
    ],
)
def test_bad_arguments(arguments, text):
    ran = launch(*arguments)
    assert ran.returncode == 2 and text in ran.stderr
