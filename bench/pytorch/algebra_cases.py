"""Linear algebra in PyTorch and JAX, as their users write it. `algebra.py` runs these cases.

Inputs and references are computed in FP64, so they are the same with and without this package. A
residual is ‖left·right − target‖ ÷ (‖left‖·‖right‖), and an error is relative to the result in FP64.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

# A timing repeats its case for about this long.
SECONDS = 0.01
LAYERS = 4


class Case(NamedTuple):
    run: Callable[[], Any]
    # The residual or the error of what `run` has given.
    check: Callable[[Any], float]
    wait: Callable[[Any], object]


def residual(left: Any, right: Any, target: Any) -> float:
    left, right, target = (
        it.cdouble() if it.is_complex() else it.double() for it in (left, right, target)
    )
    return float((left @ right - target).norm() / (left.norm() * right.norm()))


def rotated(matrix: Any, seed: int) -> Any:
    """Multiplies each row by a dense orthogonal matrix: twice a random order, random signs and Hartley's transform."""
    import torch

    n = matrix.shape[1]
    generator = torch.Generator().manual_seed(seed)
    for _ in range(2):
        order = torch.randperm(n, generator=generator).to(matrix.device)
        signs = (2 * torch.randint(2, (n,), generator=generator) - 1).to(matrix)
        spectrum = torch.fft.fft(matrix[:, order] * signs, norm="ortho")
        matrix = spectrum.real - spectrum.imag
    return matrix


def conditioned(n: int, condition: float, is_symmetric: bool) -> Any:
    """Its singular values fall geometrically, and its singular vectors are random."""
    import torch

    values = condition ** -torch.linspace(0, 1, n, device="cuda", dtype=torch.float64)
    return rotated(rotated(values.diag(), 0).T, 0 if is_symmetric else 1).contiguous()


def gaussian_process(n: int, dtype: Any) -> Callable[[], Any]:
    """The loss and the gradients of an exact Gaussian process, by Cholesky."""
    import gpytorch
    import torch

    class Model(gpytorch.models.ExactGP):  # type: ignore[misc]
        def __init__(self, x: Any, y: Any) -> None:
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.means = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.means(x), self.kernel(x))

    torch.manual_seed(0)
    x = torch.rand(n, 8, device="cuda").to(dtype)
    y = x.sum(1).sin() + 0.1 * torch.randn(n, device="cuda")
    model = Model(x, y).to(x).train()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def step() -> Any:
        with gpytorch.settings.max_cholesky_size(n):
            loss = -likelihood(model(x), y)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
        return torch.cat([it.detach().flatten() for it in (loss, *gradients)])

    return step


def candles_call(a: Any, b: Any) -> Callable[[], Any]:
    """The call that candle's `matmul` makes on its default device, found as a linked program finds it."""
    import torch

    cublas = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.partition('.')[0]}")
    # The loader searches the global scope, and then what the program has linked.
    name = "cublasGemmStridedBatchedEx"
    gemm = getattr(ctypes.CDLL(None), name, None) or getattr(cublas, name)
    handle, c = ctypes.c_void_p(), torch.empty_like(a)
    per_thread_stream, real_32f, compute_32f, default_tensor_op = ctypes.c_void_p(2), 0, 68, 99
    if cublas.cublasCreate_v2(ctypes.byref(handle)) or cublas.cublasSetStream_v2(
        handle, per_thread_stream
    ):
        raise RuntimeError("cuBLAS has not started")
    n = len(a)
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))

    def matrix(x: Any) -> tuple[object, ...]:
        return ctypes.c_void_p(x.data_ptr()), real_32f, n, ctypes.c_longlong(n * n)

    arguments = (handle, 0, 0, n, n, n, one, *matrix(b), *matrix(a), zero, *matrix(c))

    def run() -> Any:
        if status := gemm(*arguments, 1, compute_32f, default_tensor_op):
            raise RuntimeError(f"cuBLAS's status is {status}")
        return c

    return run


def in_torch(name: str, n: int, condition: float) -> Case:
    import torch

    torch.manual_seed(0)
    linalg = torch.linalg
    case = functools.partial(Case, wait=lambda _: torch.cuda.synchronize())
    if name == "gaussian_process":
        exact = gaussian_process(n, torch.float64)()
        step = gaussian_process(n, torch.float32)
        return case(step, lambda found: float((found - exact).norm() / exact.norm()))
    if name in ("complex", "candle"):
        dtype = torch.complex64 if name == "complex" else torch.float32
        a, b = torch.randn(2, n, n, device="cuda", dtype=dtype)
        run = candles_call(a, b) if name == "candle" else lambda: a @ b
        return case(run, lambda c: residual(a, b, c))
    if name == "solve_triangular":
        a = linalg.cholesky(conditioned(n, condition**2, True)).float()
        b = torch.randn(n, n, device="cuda")
        return case(lambda: linalg.solve_triangular(a, b, upper=False), lambda x: residual(a, x, b))
    a = conditioned(n, condition, name == "cholesky").float()

    def check_lu(factors: Any) -> float:
        permutation, lower, upper = torch.lu_unpack(*factors)
        return residual(lower, upper, permutation.double().T @ a.double())

    return {
        "cholesky": case(lambda: linalg.cholesky(a), lambda it: residual(it, it.T, a)),
        "lu_factor": case(lambda: linalg.lu_factor(a), check_lu),
        "qr": case(lambda: linalg.qr(a), lambda it: residual(it.Q, it.R, a)),
        "inv": case(lambda: linalg.inv(a), lambda x: residual(a, x, torch.eye(n, device="cuda"))),
    }[name]


def in_jax(name: str, n: int) -> Case:
    import jax
    import jax.numpy as jnp
    import numpy as np

    def loss(layers: Any, x: Any) -> Any:
        for weight, bias in layers:
            x = jax.nn.gelu(x @ weight + bias)
        return (x**2).mean()

    def error(function: Callable[..., Any], found: Any, *inputs: Any) -> float:
        def compare(found: Any, inputs: Any) -> Any:
            exact = jax.tree.leaves(function(*jax.tree.map(lambda it: it.astype("f8"), inputs)))
            wrong = sum(((a - b) ** 2).sum() for a, b in zip(jax.tree.leaves(found), exact))
            return jnp.sqrt(wrong / sum((it**2).sum() for it in exact))

        with jax.enable_x64():
            untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
            return float(jax.jit(compare, compiler_options=untuned)(found, inputs))

    def normal(seed: int) -> Any:
        return np.random.default_rng(seed).standard_normal((n, n), np.float32)

    # NumPy makes the inputs, as XLA would compile a program for each.
    with ThreadPoolExecutor() as pool:
        x, *weights = pool.map(normal, range(2 if name == "jax_product" else 1 + LAYERS))
    if name == "jax_product":
        x, y = jax.block_until_ready(jax.device_put([x, *weights]))
        return Case(lambda: x @ y, lambda c: error(jnp.matmul, c, x, y), jax.block_until_ready)

    @jax.jit  # type: ignore[untyped-decorator]
    def step(layers: Any, velocity: Any, x: Any) -> Any:
        """SGD with momentum. After the first step, the velocity is the gradient."""
        slopes = jax.grad(loss)(layers, x)
        velocity = jax.tree.map(lambda old, slope: 0.9 * old + slope, velocity, slopes)
        return jax.tree.map(lambda value, speed: value - 1e-3 * speed, layers, velocity), velocity

    first = [(weight * (2 / n) ** 0.5, np.zeros(n, np.float32)) for weight in weights]
    at_rest = jax.tree.map(lambda it: np.zeros(it.shape, it.dtype), first)
    x, first, at_rest = jax.block_until_ready(jax.device_put((x, first, at_rest)))
    state = [first, at_rest]

    def run() -> Any:
        state[:] = step(*state, x)
        return state[1]

    return Case(run, lambda found: error(jax.grad(loss), found, first, x), jax.block_until_ready)


def seconds_of(case: Case, runs: int) -> float:
    start = time.perf_counter()
    for _ in range(runs):
        result = case.run()
    case.wait(result)
    return (time.perf_counter() - start) / runs


def calls_taken() -> int:
    package = sys.modules.get("gpu_device_manager")
    return package.stats()["split_products"] if package else 0


def free_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def reply(answer: object = None) -> Any:
    """Gives the next request."""
    print(json.dumps(answer), flush=True)
    return json.loads(sys.stdin.readline() or sys.exit())


def serve(name: str, n: int, condition: float) -> None:
    """Answers "prepare", "start", "check", "warm" and each "time", and returns at "forget"."""
    case = in_jax(name, n) if name.startswith("jax") else in_torch(name, n, condition)
    free_memory()
    reply()
    before = calls_taken()
    result = case.run()
    case.wait(result)
    reply(calls_taken() - before)
    found = case.check(result)
    del result
    reply(found)
    seconds = seconds_of(case, 1)
    if seconds < SECONDS:
        seconds = seconds_of(case, 3)
    request = reply()
    while request == ["time"]:
        # The GPU has last served another process, and its switch would show in a short timing.
        if seconds < 10 * SECONDS:
            seconds_of(case, 1)
        request = reply(seconds_of(case, max(1, round(SECONDS / seconds))))


def start(cases: list[str]) -> None:
    """Does the slow part of the first case's work, while the other processes do the same."""
    if cases[0].startswith("jax"):
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
        jax.devices()
    else:
        import torch

        torch.linalg.cholesky(conditioned(64, 10, True))
        if "gaussian_process" in cases:
            with contextlib.suppress(ImportError):
                importlib.import_module("gpytorch")
    # Each collection would else visit all that was imported.
    gc.freeze()


def main() -> None:
    start(sys.argv[1:])
    request = json.loads(sys.stdin.readline() or sys.exit())
    while True:
        if request[0] == "prepare":
            serve(*request[1:])
        free_memory()
        request = reply()


if __name__ == "__main__":
    main()
