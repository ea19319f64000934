"""Whole JAX programs. Each has a process of its own, as PyTorch has loaded cuBLAS into this one."""

import pytest

START = """
import jax, jax.numpy as jnp, numpy as np, gpu_device_manager as gdm
jax.config.update("jax_default_matmul_precision", "highest")
rng = np.random.default_rng(0)
def integers(*shape):
    return rng.integers(-8, 9, shape).astype("f4")
def splits():
    return gdm.stats()["split_products"]
"""


@pytest.fixture
def run_jax(run):
    """XLA chooses between cuBLAS and its own kernels by timing, which a shared GPU would upset."""
    settings = {
        "XLA_FLAGS": "--xla_gpu_enable_triton_gemm=false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    return lambda program: run(program, start=START, **settings).stdout


def test_products_of_every_layout_are_taken(run_jax):
    program = """
a, b = integers(2048, 1536), integers(1536, 1792)
z, w = a + 1j * integers(*a.shape), b + 1j * integers(*b.shape)
for pattern, left, right in [
    ("mk,kn->mn", a, b),
    ("km,kn->mn", a.T, b),
    ("mk,nk->nm", a, b.T),
    ("bmk,bkn->bmn", integers(4, 1024, 768), integers(4, 768, 1280)),
    ("mk,kn->mn", z, w),
]:
    before = splits()
    found = np.asarray(jnp.einsum(pattern, left, right))
    print(splits() > before, np.array_equal(found, np.einsum(pattern, left, right, optimize=True)))
"""
    assert run_jax(program) == 5 * "True True\n"


def test_pytorchs_graphs_keep_their_scratch_memory_beside_a_jax_that_has_not_started(run):
    """Opening the device loads cuBLAS behind aliases. A complex product needs scratch memory."""
    program = """
import gpu_device_manager as gdm
gdm.stats()
import torch
z, graph = torch.ones(2048, 2048, dtype=torch.complex64, device="cuda"), torch.cuda.CUDAGraph()
expected = z @ z
with torch.cuda.graph(graph):
    found = z @ z
graph.replay()
print(torch.equal(found, expected), gdm.stats()["split_products"])
print("cublas-alias" in open("/proc/self/maps").read())
"""
    assert run(program, start="").stdout == "True 2\nTrue\n"


def test_the_default_precision_stays_with_cublas(run_jax):
    program = """
x = jnp.ones((2048, 2048))
print(float(jnp.matmul(x, x, precision="default").mean()), splits())
"""
    assert run_jax(program) == "2048.0 0\n"


def test_a_jitted_step_is_right_at_every_address_and_its_graphs_hold_no_memory(run_jax):
    program = """
def loss(layers, x):
    for weights, bias in layers:
        x = jnp.tanh(x @ weights + bias)
    return (x**2).sum()

layers = [(integers(2048, 2048) / 256, integers(2048) / 8) for _ in range(3)]
x = integers(2048, 2048) / 8
with jax.enable_x64():
    expected = jax.grad(loss)(*jax.tree.map(lambda it: it.astype("f8"), (layers, x)))
    expected = jax.tree.map(np.asarray, expected)
layers, step = jax.device_put(layers), jax.jit(jax.grad(loss))
# Results that are kept move the next ones, for more times than XLA keeps captures.
results = [step(layers, x + 0) for _ in range(20)]
for found in results:
    for ours, exact in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert np.abs(np.asarray(ours) - exact).max() < 1e-4 * np.abs(exact).max()
print(splits() >= 8, gdm.stats()["in_use"] < x.nbytes)
"""
    assert run_jax(program) == "True True\n"


def test_solvers_are_taken(run_jax):
    program = """
n = 8192
x = jax.random.normal(jax.random.key(0), (n, n))
a = x @ x.T / n + jnp.eye(n)
before = splits()
factor = jnp.linalg.cholesky(a).block_until_ready()
between = splits()
solution = jax.scipy.linalg.solve_triangular(factor, x, lower=True).block_until_ready()
print(before < between < splits())
print(jnp.abs(factor @ factor.T - a).max() < 1e-4, jnp.abs(factor @ solution - x).max() < 1e-3)
"""
    assert run_jax(program) == "True\nTrue True\n"
