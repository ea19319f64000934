# mypy: allow-untyped-decorators
"""PyTorch under `enable()`. These need a GPU of compute capability 9.0, and are run as

python -m gpu_device_manager -m pytest bindings/python/tests/gpu
"""

import gc
import math
import random
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import gpu_device_manager as gdm

MIB = 1 << 20
STALL_CYCLES = 300_000_000


@contextmanager
def splits(count: int) -> Iterator[None]:
    before = gdm.stats()["split_products"]
    yield
    assert gdm.stats()["split_products"] - before == count


def integers(*shape: int) -> torch.Tensor:
    """Every way to multiply and add these gives the exact result."""
    return torch.randint(-8, 9, shape, device="cuda").float()


def odd_view(rng: random.Random, *shape: int) -> torch.Tensor:
    """Maybe transposed, with padded rows, and at an address that is aligned only to 4 bytes."""
    *batch, rows, columns = shape
    is_transposed, skip = rng.random() < 0.5, rng.choice([0, 1, 3, 4])
    stored = (columns, rows + skip) if is_transposed else (rows, columns + skip)
    view = integers(*batch, *stored)[..., skip:]
    return view.mT if is_transposed else view


def assert_exact(found: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(24))
def test_odd_shapes_strides_and_scalars(seed: int) -> None:
    rng = random.Random(seed)
    m, n, k = (rng.randint(700, 2100) for _ in range(3))
    a, b = odd_view(rng, m, k), odd_view(rng, k, n)
    addend = rng.choice([integers(n), integers(m, 1), odd_view(rng, m, n)])
    alpha, beta = rng.choice([1, -2, 0.5]), rng.choice([0, 1, 1, -0.25])
    padded = torch.full((m, n + 3), 7.0, device="cuda")
    with splits(2):
        found = torch.addmm(addend, a, b, alpha=alpha, beta=beta)
        torch.mm(a, b, out=padded[:, 1:-2])
    product = a.double() @ b.double()
    assert_exact(found, alpha * product + beta * addend.double())
    assert_exact(padded, torch.nn.functional.pad(product, (1, 2), value=7))


def test_batches() -> None:
    before = gdm.stats()["split_products"]
    for seed in range(16):
        rng = random.Random(seed)
        batch, (m, n, k) = rng.randint(9, 40), (rng.randint(300, 900) for _ in range(3))
        a, c = odd_view(rng, batch, m, k), integers(batch, m, n)
        b = odd_view(rng, k, n).expand(batch, k, n) if seed % 2 else odd_view(rng, batch, k, n)
        found = torch.baddbmm(c, a, b, alpha=2, beta=-1)
        assert_exact(found, 2 * a.double() @ b.double() - c.double())
    # Small matrices whose rows are not aligned would be slower, and stay with cuBLAS.
    assert gdm.stats()["split_products"] >= before + 8


def test_zero_scalars_infinities_and_activations() -> None:
    a, b, bias = integers(1024, 1024), integers(1024, 1024), integers(1024)
    product, nans = a.double() @ b.double(), torch.full_like(a, torch.nan)
    with splits(3):
        assert_exact(torch.addmm(nans, a, b, beta=0), product)
        assert_exact(torch._addmm_activation(bias, a, b), (product + bias).relu())
        found = torch._addmm_activation(bias, a / 256, b, use_gelu=True)
    expected = torch.nn.functional.gelu(product / 256 + bias, approximate="tanh")
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)
    with splits(0):
        assert_exact(torch.addmm(b, a, b, alpha=0), b.double())
    a[3, 5], b[9, 2] = torch.inf, torch.nan
    with splits(1):
        assert_exact(a @ b, a.double() @ b.double())


def test_other_products_stay_with_cublas(monkeypatch: pytest.MonkeyPatch) -> None:
    a, bias = integers(1024, 1024).sign(), integers(1024)
    with splits(0):
        product = a.double() @ a.double()
        assert_exact(a[:64, :64] @ a[:64, :64], a[:64, :64].double() @ a[:64, :64].double())
        assert_exact(a.half() @ a.half(), product)
        assert_exact(torch.addmm(bias.half(), a.half(), a.half()), product + bias)
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        assert_exact(a @ a, product)
        assert_exact(torch.addmm(bias, a, a), product + bias)


def test_threads_multiply_on_their_own_streams() -> None:
    a, verdicts = integers(3072, 3072), list[bool]()
    expected = (a.double() @ a.double()).float()
    torch.cuda.synchronize()

    def work(scale: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            products = [(scale * a) @ a for _ in range(8)]
            verdicts.extend(torch.equal(product, scale * expected) for product in products)

    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(1, 5)]
    with splits(32):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert verdicts == [True] * 32


@pytest.mark.parametrize("reader_is_default", [False, True])
def test_record_stream_keeps_memory_from_reuse(reader_is_default: bool) -> None:
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    reader, owner = streams if reader_is_default else streams[::-1]
    with torch.cuda.stream(owner):
        source = torch.full((MIB,), 7, device="cuda")
        copy = source + 1
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        torch.cuda._sleep(STALL_CYCLES)
        copy.copy_(source)
    source.record_stream(reader)
    del source
    with torch.cuda.stream(owner):
        successors = [torch.full((MIB,), 9, device="cuda") for _ in range(8)]
    assert not reader.query(), "the host waited"
    torch.cuda.synchronize()
    assert copy.unique().tolist() == [7] and torch.cat(successors).unique().tolist() == [9]


def settled_reserve() -> int:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return int(torch.cuda.memory_reserved())


def test_graphs_keep_their_memory_share_a_pool_and_give_it_back() -> None:
    x, w = integers(3072, 3072), torch.eye(3072, device="cuda").roll(1, 0)

    def capture(scale: int, pool: object) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        graph = torch.cuda.CUDAGraph()
        with splits(2), torch.cuda.graph(graph, pool=pool):
            total = ((scale * x) @ w @ w).sum(0)
        return graph, total

    # PyTorch cannot make its cuBLAS handle during a capture.
    torch.mm(x, w)
    capture(1, None)
    before, pool = settled_reserve(), torch.cuda.graph_pool_handle()
    outside = torch.cuda.memory_allocated()
    graphs = [capture(1, pool)]
    first = torch.cuda.memory_allocated() - outside
    graphs += [capture(scale, pool) for scale in range(2, 6)]
    assert first >= 2 * x.nbytes and torch.cuda.memory_allocated() - outside < 2 * first
    bystanders = [torch.full_like(x, 5) for _ in range(8)]
    x.copy_(integers(3072, 3072))
    for scale, (graph, total) in enumerate(graphs, 1):
        graph.replay()
        assert torch.equal(total, scale * x.sum(0).roll(-2))
    assert all(bool((other == 5).all()) for other in bystanders)
    del graphs, graph, total, bystanders
    assert settled_reserve() <= before + 40 * MIB


def test_graphed_training_matches_eager() -> None:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512)]
    model = torch.nn.Sequential(*layers).cuda()
    x = torch.randn(2048, 1024, device="cuda")

    def gradient(forward: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return torch.autograd.grad(forward(x).square().sum(), layers[0].weight)[0].clone()

    expected = gradient(model)
    graphed = torch.cuda.make_graphed_callables(model, (torch.zeros_like(x),))
    with splits(0):
        for _ in range(3):
            assert torch.equal(gradient(graphed), expected)


def test_the_program_goes_on_after_running_out() -> None:
    with pytest.raises(
        torch.OutOfMemoryError, match=r"CUDA out of memory.*asked for 1\.0 TiB.*in use"
    ):
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    assert torch.empty(0, device="cuda").numel() == 0
    assert int(torch.ones(MIB, device="cuda").sum()) == MIB


@pytest.mark.parametrize("size", [0, 1, 3 * MIB])
def test_raw_allocations(size: int) -> None:
    before, side = torch.cuda.memory_allocated(), torch.cuda.Stream()
    pointers = [torch.cuda.caching_allocator_alloc(size, stream=stream) for stream in (None, side)]
    assert torch.cuda.memory_allocated() - before == 2 * 512 * math.ceil(size / 512)
    for pointer in pointers:
        torch.cuda.caching_allocator_delete(pointer)
    assert torch.cuda.memory_allocated() == before


def test_thrust_and_lazy_clones_get_memory_and_give_it_back() -> None:
    x = torch.arange(MIB, device="cuda").remainder(5)
    before = torch.cuda.memory_allocated()
    assert x.view(-1, 1).unique(dim=0).flatten().tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(x.clone()._lazy_clone().add_(1), x + 1)
    assert torch.cuda.memory_allocated() == before


def test_statistics() -> None:
    settled_reserve()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.cuda.max_memory_allocated() == before == gdm.stats()["in_use"]
    torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
    for module in (torch.cuda, torch.accelerator):
        assert module.memory_allocated() == before
        assert module.max_memory_allocated() == before + 300 * MIB <= module.max_memory_reserved()
    assert "Allocated memory" in torch.cuda.memory_summary()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == before
    assert torch.cuda.max_memory_reserved() == settled_reserve()


def test_a_loop_with_workers_nccl_and_autocast_learns() -> None:
    torch.manual_seed(0)
    torch.distributed.init_process_group(
        "nccl", rank=0, world_size=1, store=torch.distributed.HashStore()
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 1).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    loader = torch.utils.data.DataLoader(torch.randn(8192, 64), 256, num_workers=2, pin_memory=True)
    for batch in loader:
        x = batch.cuda(non_blocking=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.distributed.destroy_process_group()
    assert loss.item() < 1e-3


def test_solvers_that_call_cublas() -> None:
    a = torch.randn(4096, 4096, device="cuda") + 200 * torch.eye(4096, device="cuda")
    x = torch.randn(4096, 2048, device="cuda")
    torch.testing.assert_close(torch.linalg.solve(a, a @ x), x, rtol=0, atol=1e-4)


def test_cudnn_benchmark(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    images, filters = integers(8, 16, 32, 32), integers(32, 16, 3, 3)
    expected = torch.nn.functional.conv2d(images.cpu(), filters.cpu())
    found = torch.nn.functional.conv2d(images, filters)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0.5)


@pytest.mark.parametrize(
    "call",
    [
        torch.cuda.memory_snapshot,
        torch.cuda.MemPool,
        lambda: torch.cuda.set_per_process_memory_fraction(0.5),
        lambda: torch.ones(4, device="cuda").untyped_storage()._share_cuda_(),
    ],
)
def test_refusals_name_the_remedy(call: Callable[[], object]) -> None:
    with pytest.raises(gdm.Error, match="needs PyTorch's own allocator.*--no-memory"):
        call()


def test_matmul_takes_tensors() -> None:
    a, b = integers(3, 40, 60), integers(120, 100)
    for right in (b[:60], b[:50, :60].T, b[::2, ::2], b[:60, 7], b[:1].expand(60, 100)):
        found = torch.from_dlpack(gdm.matmul(a, right))
        assert found.is_cuda and torch.equal(found, a @ right)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL_CYCLES)
        late = a[0].sign().bfloat16()
        assert torch.equal(torch.from_dlpack(gdm.matmul(late, late.T)), late @ late.T)
    on_host = np.from_dlpack(gdm.matmul(b, b.T), device="cpu")
    assert np.array_equal(on_host, (b @ b.T).cpu().numpy())
    with pytest.raises(ValueError, match="on devices"):
        gdm.matmul(b, b.T.cpu())


def run(program: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", f"import gpu_device_manager as gdm\n{program}"]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.parametrize(("products", "memory"), [(True, False), (False, True)])
def test_either_works_alone(products: bool, memory: bool) -> None:
    ran = run(f"""
gdm.enable(products={products}, memory={memory})
import torch
x, graph = torch.ones(3072, 3072, device="cuda"), torch.cuda.CUDAGraph()
x[:8] @ x[:, :8]
with torch.cuda.graph(graph):
    y = x @ x
graph.replay()
print(y.unique().tolist(), gdm.stats()["split_products"], torch.cuda.get_allocator_backend())
""")
    expected = f"[3072.0] {int(products)} {'pluggable' if memory else 'native'}\n"
    assert (ran.returncode, ran.stdout) == (0, expected), ran.stderr


@pytest.mark.parametrize("part", ["products", "memory"])
def test_too_late_is_an_error(part: str) -> None:
    ran = run(f"import torch; torch.ones(1).cuda(); gdm.enable(products={part == 'products'})")
    assert f"gpu_device_manager.Error: it is too late for the {part}" in ran.stderr


def test_compiling_works_and_its_graphs_are_refused() -> None:
    def layer(x: torch.Tensor) -> torch.Tensor:
        return (x @ x).relu()

    x = integers(1024, 1024)
    with splits(2):
        assert torch.equal(torch.compile(layer)(x), layer(x))
    torch.compiler.reset()
    graphed = torch.compile(layer, mode="reduce-overhead")
    with pytest.raises(RuntimeError, match="CUDA graphs needs.*max-autotune-no-cudagraphs"):
        for _ in range(3):
            graphed(x)
