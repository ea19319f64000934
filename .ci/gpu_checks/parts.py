"""What each part runs, and which archives of the bundle it needs."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .bundle import ROOT
from .job import Job, Stage

Command = Sequence[str | Path]

NEEDS_A_GPU = "needs an NVIDIA GPU"
PRODUCTS = "generated_products::"
RANKS = "collectives::"
ALLOCATOR = "allocator::"
# What the allocator's mode can change. The sanitizer's part has more tests with separate allocations.
BY_MODE = (
    "memory::",
    "ordering::",
    "graphs::",
    "open_captures::",
    "parallel_graphs::",
    "indirect::",
    "stats::",
    "hazards::captures::",
    "hazards::lifetimes::",
    "hazards::unwritten::",
)
# These run above the backend alone, or test what HIP leaves to the full precision of its library.
NOT_ON_HIP = ("logs::", "settings::", "split::values::", "hazards::growth::")
# Each run of an example makes a context. The other tests are about files, and run on the host backend.
EXAMPLES = (
    "without_arguments::",
    "doctor",
    "data_parallel",
    "_of_data_parallel",
    "each_precision",
    "workers_share",
)
SANITIZED = [
    ("inference::groups::", "tensor_maps::", "shared_owners::"),
    ("memory::", "copies::", "ordering::", "kernels::", "launches::", "indirect::", "graphs::"),
    ("split::every_layout",),
    ("split::a_result_of", "split::symmetry::", "split::exactness::"),
    (PRODUCTS,),
]
# These leak, fault or make the driver refuse on purpose.
NOT_SANITIZED = ["at_exit", "a_kernel_faults", "bad_modules", "a_fault_is"]


@dataclass(frozen=True)
class Setup:
    programs: Path
    logs: Path
    is_host: bool
    seconds: float
    workloads: Path | None

    @property
    def suite(self) -> Path:
        return self.programs / "deps/suite"


def listed(command: Command, *arguments: str) -> list[str]:
    lines = subprocess.check_output([*command, "--list", *arguments], text=True).splitlines()
    return [line.removesuffix(": test") for line in lines if line.endswith(": test")]


def reasons(program: Path) -> dict[str, str]:
    """Why each ignored test is ignored."""
    names = listed([program], "--ignored")
    if not names:
        return {}
    # The variable keeps the program from running those whose needs are met.
    variables = os.environ | {"TESTS_LISTING": "1"}
    printed = subprocess.check_output([program, "--exact", *names], env=variables, text=True)
    return dict(re.findall(r"^test (\S+) .*\.\.\. ignored(?:, )?(.*)", printed, re.MULTILINE))


def shards(job: Job, tests: list[str], count: int) -> list[Job]:
    """Tests take turns on the GPU within a process, so they are spread over several."""
    if not tests:
        raise ChildProcessError(f"{job.name} has no tests")
    count = min(count, len(tests))
    return [replace(job, tests=tests[first::count]) for first in range(count)]


def libraries() -> dict[str, str]:
    """For programs that ask only the system's loader: NVIDIA's wheels, and then the toolkit."""
    package = importlib.util.find_spec("nvidia")
    places = package.submodule_search_locations if package else None
    folders = [str(lib) for place in places or [] for lib in sorted(Path(place).glob("*/lib"))]
    folders += [os.environ.get("LD_LIBRARY_PATH", ""), "/usr/local/cuda/lib64"]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def ordinary_tests(setup: Setup) -> list[str]:
    """Those of the suite that can share the GPU."""
    ignored = reasons(setup.suite)
    return [name for name in listed([setup.suite]) if ignored.get(name, NEEDS_A_GPU) == NEEDS_A_GPU]


def suite_job(setup: Setup, name: str) -> Job:
    """With the flag, a suite that does not find the GPU fails instead of passing on the host."""
    return Job(name, [setup.suite] if setup.is_host else [setup.suite, "--include-ignored"])


def suite(setup: Setup) -> list[Job]:
    elsewhere = (RANKS, PRODUCTS, ALLOCATOR)
    tests = [name for name in ordinary_tests(setup) if not name.startswith(elsewhere)]
    return shards(suite_job(setup, "pages"), tests, 4)


def allocators(setup: Setup) -> list[Job]:
    tests = ordinary_tests(setup)
    by_mode = [name for name in tests if name.startswith(BY_MODE)]
    jobs = []
    for mode in ["segments", "separate"]:
        job = replace(suite_job(setup, mode), variables={"GPU_MANAGER_ALLOCATOR": mode})
        jobs += shards(job, by_mode, 1)
    own = [name for name in tests if name.startswith(ALLOCATOR)]
    return jobs + shards(replace(suite_job(setup, "its own tests"), stage=Stage.ALONE), own, 1)


def nccl(setup: Setup) -> list[Job]:
    tests = [name for name in ordinary_tests(setup) if name.startswith(RANKS)]
    return shards(replace(suite_job(setup, "ranks"), stage=Stage.SPINNING), tests, len(tests))


def large(setup: Setup) -> list[Job]:
    tests = [name for name, reason in reasons(setup.suite).items() if reason != NEEDS_A_GPU]
    return shards(replace(suite_job(setup, "alone"), stage=Stage.ALONE), tests, 1)


def hip(setup: Setup) -> list[Job]:
    command = [ROOT / ".ci/hip-on-cuda/suite", setup.suite]
    ignored = reasons(setup.suite)
    tests = [name for name in listed(command) if name not in ignored]
    job = Job("hip", command, {"ROCM_PATH": str(setup.programs / "rocm")} | libraries())
    ranks = [name for name in tests if name.startswith(f"{RANKS}results::every_operation")]
    others = [name for name in tests if not name.startswith((RANKS, *NOT_ON_HIP))]
    return shards(job, others, 2) + shards(replace(job, stage=Stage.SPINNING), ranks, 1)


def sanitizer(setup: Setup) -> list[Job]:
    tool = [
        "compute-sanitizer",
        "--leak-check=full",
        "--report-api-errors=no",
        "--error-exitcode=1",
    ]
    variables = {
        "GPU_MANAGER_ALLOCATOR": "separate",
        "SUITE_SANITIZED": "1",
        "SUITE_PRODUCTS": "1000",
    }
    tests = [name for name in ordinary_tests(setup) if not any(x in name for x in NOT_SANITIZED)]
    jobs = []
    for modules in SANITIZED:
        chosen = [name for name in tests if name.startswith(modules)]
        arguments = ["--include-ignored", "--test-threads=1", "--exact", *chosen]
        command: Command = [*tool, setup.suite, *arguments]
        jobs.append(
            Job(f"from {modules[0]}", command, variables, expected="ERROR SUMMARY: 0 errors")
        )
    return jobs


def units(setup: Setup) -> list[Job]:
    program = setup.programs / "deps/gpu_device_manager"
    ignored = reasons(program)
    tests = [name for name in listed([program]) if ignored.get(name) in (None, "needs NVRTC")]
    return shards(Job("library", [program], {"CARGO_MANIFEST_DIR": str(ROOT)}), tests, 1)


def examples(setup: Setup) -> list[Job]:
    program = setup.programs / "deps/examples"
    return shards(Job("examples", [program]), listed([program], *EXAMPLES), 1)


def simulation(setup: Setup) -> list[Job]:
    command: Command = [setup.programs / "deps/simulation", "--ignored", "long_run_on_the_default"]
    variables = {"SIMULATION_PROGRAMS": "500"}
    return [Job("random programs", command, variables, expected="ok. 1 passed")]


def products(setup: Setup) -> list[Job]:
    # The test computes its references on every core, which the others need more.
    command: Command = ["nice", setup.suite, PRODUCTS, "--nocapture"]
    return [Job("20,000 cases", command, {"SUITE_PRODUCTS": "20000"}, expected="ok. 1 passed")]


def c(setup: Setup) -> list[Job]:
    backend = "the host backend" if setup.is_host else "a GPU"
    return [
        Job("api.c", [setup.programs / "c/api"], expected=f"works on {backend}"),
        Job("sample.c", [setup.programs / "c/sample"], expected="14.*32.*32.*77"),
    ]


def preload(setup: Setup) -> list[Job]:
    variables = {"LD_PRELOAD": str(setup.programs / "c/libgpu_device_manager_preload.so")}
    variables |= libraries()
    forced = variables | {"GPU_MANAGER_SPLIT_BLOCK": "8"}
    return [
        Job("program.c", [setup.programs / "c/unchanged"], variables),
        Job("routines.c", [setup.programs / "c/routines"], forced, expected="are right"),
    ]


def with_wheel(setup: Setup) -> dict[str, str]:
    """Installs the wheel, and gives the variable by which Python finds it."""
    site = setup.programs / "site"
    if not site.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        subprocess.check_call([*pip, "--target", site, *setup.programs.glob("wheel/*.whl")])
    return {"PYTHONPATH": str(site)}


def python(setup: Setup) -> list[Job]:
    pytest = [sys.executable, "-m", "gpu_device_manager", "-m", "pytest"]
    pytest += ["-n6", "-rsf", "--durations=8", "-pno:cacheprovider"]
    return [Job("pytest", [*pytest, ROOT / "bindings/python/tests"], with_wheel(setup))]


def llm(setup: Setup) -> list[Job]:
    script = ROOT / "examples/llm/compare/check.py"
    command: Command = [sys.executable, script, setup.programs / "release/llm", "--small-only"]
    # PyTorch's threads would take every core, for models this small.
    return [Job("check.py", command, {"OMP_NUM_THREADS": "2"}, expected="all checks passed")]


def cubecl(setup: Setup) -> list[Job]:
    def tests(name: str, count: int, *flags: str) -> list[Job]:
        program = setup.programs / "cubecl" / name
        return shards(Job(name, [program, *flags]), listed([program]), count)

    if setup.is_host:
        return tests("runtime", 1) + tests("products", 1)
    training: Command = [setup.programs / "cubecl/transformer"]
    return [
        Job("transformer", training, expected=r"our Linear: loss from 5\.\d+ to [0-4]\."),
        *tests("products", 1, "--include-ignored"),
        *tests("runtime", 1, "--include-ignored"),
        *tests("upstream", 7),
    ]


def benchmarks(setup: Setup) -> list[Job]:
    command: list[str | Path] = [sys.executable, ROOT / "bench/page/regenerate.py"]
    command += ["--programs", setup.programs / "release", "--output", setup.logs]
    # The rest of the time is for the page and its chart.
    command += ["--seconds", str(setup.seconds - 10)]
    if setup.workloads:
        command += ["--workloads", setup.workloads]
    return [Job("the page", command, libraries(), Stage.ALONE)]


def bench(setup: Setup, name: str) -> Job:
    return Job(name, [setup.programs / "release/bench", name], libraries(), Stage.ALONE)


def shapes(setup: Setup) -> list[Job]:
    return [bench(setup, name) for name in ["shapes", "first-product"]]


def algebra(setup: Setup) -> list[Job]:
    return [bench(setup, "algebra")]


def sharing(setup: Setup) -> list[Job]:
    return [bench(setup, name) for name in ["share", "offload", "spill", "partition"]]


def solvers(setup: Setup) -> list[Job]:
    # The rest of the time is for the last row.
    seconds = max(setup.seconds - 10, 1)
    script = ROOT / "bench/pytorch/algebra.py"
    command: Command = [sys.executable, script, "--no-triton", f"--seconds={seconds}"]
    return [Job("algebra.py", command, with_wheel(setup), Stage.ALONE)]


@dataclass(frozen=True)
class Part:
    jobs: Callable[[Setup], list[Job]]
    archives: list[str]
    about: str
    # Whether `checks` has it. The others measure speed, or need a long release build.
    is_check: bool = True


# Jobs start in this order, so the long ones come first.
PARTS = {
    "suite": Part(suite, ["tests"], "the suite"),
    "python": Part(python, ["wheel"], "the wheel, with PyTorch, CuPy and JAX"),
    "products": Part(products, ["tests"], "20,000 generated products"),
    "sanitizer": Part(sanitizer, ["tests"], "a part of it under compute-sanitizer"),
    "hip": Part(hip, ["tests", "hip"], "the suite, through a HIP that forwards to CUDA"),
    "llm": Part(
        llm, ["benchmarks"], "examples/llm against transformers, on small models", is_check=False
    ),
    "cubecl": Part(
        cubecl, ["cubecl"], "the CubeCL runtime, CubeCL's own tests, and Burn", is_check=False
    ),
    "examples": Part(examples, ["tests"], "the examples"),
    "allocators": Part(
        allocators, ["tests"], "the allocator's tests, and those that its other modes can change"
    ),
    "units": Part(units, ["tests"], "the library's unit tests, with this machine's NVRTC"),
    "simulation": Part(simulation, ["tests"], "500 random programs"),
    "c": Part(c, ["c"], "the C library"),
    "preload": Part(preload, ["c"], "programs of cuBLAS calls, with the preload library"),
    "nccl": Part(nccl, ["tests"], "collectives, among processes that share the GPU"),
    "large": Part(large, ["tests"], "the tests that need gigabytes, or the GPU to themselves"),
    "benchmarks": Part(
        benchmarks, ["benchmarks"], "the files of docs/benchmarks.*, among the logs", is_check=False
    ),
    "shapes": Part(
        shapes, ["benchmarks"], "the speed of split products of many shapes", is_check=False
    ),
    "algebra": Part(
        algebra, ["benchmarks"], "the speed of complex products, syrk and trsm", is_check=False
    ),
    "sharing": Part(
        sharing,
        ["benchmarks"],
        "the speed of shared buffers, offload, spilling and partitions",
        is_check=False,
    ),
    "solvers": Part(
        solvers,
        ["wheel"],
        "the speed and residuals of PyTorch's and JAX's linear algebra",
        is_check=False,
    ),
}
CHECKS = [name for name, part in PARTS.items() if part.is_check]
