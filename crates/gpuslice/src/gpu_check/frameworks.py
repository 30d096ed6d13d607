"""frameworks.py CASE BUDGET_MIB: runs one framework under a memory budget. Exit 77 is a skip."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

MIB = 1 << 20
STEP = 128 * MIB
NOT_INSTALLED = 77


def load(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        print(f"{name} is not installed")
        sys.exit(NOT_INSTALLED)
    return importlib.import_module(name)


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


def fill(allocate: Callable[[], object], budget: int) -> str:
    """Allocates until refused, which must be as out of memory, late enough and within budget."""
    held: list[object] = []
    while len(held) * STEP <= budget:
        try:
            held.append(allocate())
        except Exception as error:
            words = f"{type(error).__name__} {error}".lower().replace(" ", "")
            if "outofmemory" not in words:
                raise
            taken = len(held) * STEP
            require(taken >= budget // 2, f"refused after only {taken // MIB} MiB")
            return f"refused after {taken // MIB} MiB"
    sys.exit("it was never refused")


def start_pytorch(budget: int, allocator: str = "") -> Any:
    if allocator:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    torch = load("torch")
    if torch.version.cuda is None:
        print("this build of torch has no CUDA")
        sys.exit(NOT_INSTALLED)
    totals = [torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties(0).total_memory]
    require(totals == [budget, budget], f"it sees totals of {totals} bytes")
    return torch


def pytorch(budget: int, allocator: str = "") -> str:
    torch = start_pytorch(budget, allocator)
    outcome = fill(lambda: torch.zeros(STEP, dtype=torch.uint8, device="cuda"), budget)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    ones = torch.ones(1024, 1024, device="cuda")
    require((ones @ ones)[0, 0].item() == 1024, "a product is wrong after the refusal")
    return outcome


def pytorch_graphs(budget: int) -> str:
    torch = start_pytorch(budget)
    total = torch.zeros(MIB, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += torch.ones_like(total)
    outcome = fill(lambda: torch.zeros(STEP, dtype=torch.uint8, device="cuda"), budget)
    torch.cuda.empty_cache()
    for _ in range(5):
        graph.replay()
    require(total[0].item() == 5, "the graph did not replay")
    return outcome


def pytorch_dataloader(budget: int) -> str:
    torch = start_pytorch(budget)
    data = torch.utils.data
    numbers = data.TensorDataset(torch.arange(1000))
    for method in ["fork", "spawn"]:
        loader = data.DataLoader(
            numbers, batch_size=50, num_workers=2, pin_memory=True, multiprocessing_context=method
        )
        total = sum(batch.cuda().sum().item() for (batch,) in loader)
        require(total == 499500, f"workers started by {method} gave a sum of {total}")
    return fill(lambda: torch.zeros(STEP, dtype=torch.uint8, device="cuda"), budget)


def jax(budget: int) -> str:
    module = load("jax")
    device = module.devices()[0]
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in [12, 13]):
        print("this build of jax has no CUDA")
        sys.exit(NOT_INSTALLED)
    require(device.platform == "gpu", "it fell back to the CPU")
    limit = device.memory_stats()["bytes_limit"]
    require(budget // 2 <= limit <= budget, f"it sized its pool at {limit // MIB} MiB")
    return fill(lambda: module.numpy.ones(STEP // 4).block_until_ready(), budget)


def cupy(budget: int) -> str:
    module = load("cupy")
    total = module.cuda.runtime.memGetInfo()[1]
    require(total == budget, f"it sees a total of {total} bytes")
    require(int(module.arange(1000).sum()) == 499500, "a sum is wrong")
    return fill(lambda: module.zeros(STEP, dtype="uint8"), budget)


def triton(budget: int) -> str:
    compiler = load("triton")
    torch = start_pytorch(budget)
    # Triton finds a kernel's names among its module's globals.
    globals()["tl"] = load("triton.language")
    numbers = torch.ones(1024, device="cuda")
    compiler.jit(double_in_place)[(1,)](numbers)
    require(numbers.sum().item() == 2048, "the kernel's result is wrong")
    return fill(lambda: torch.zeros(STEP, dtype=torch.uint8, device="cuda"), budget)


tl: Any = None


# Triton reads a kernel's annotations as its own types.
def double_in_place(numbers):  # type: ignore[no-untyped-def]
    places = numbers + tl.arange(0, 1024)
    tl.store(places, 2 * tl.load(places))


CASES: dict[str, Callable[[int], str]] = {
    "pytorch": pytorch,
    "pytorch-expandable-segments": lambda budget: pytorch(budget, "expandable_segments:True"),
    "pytorch-async-allocator": lambda budget: pytorch(budget, "backend:cudaMallocAsync"),
    "pytorch-graphs": pytorch_graphs,
    "pytorch-dataloader": pytorch_dataloader,
    "jax": jax,
    "cupy": cupy,
    "triton": triton,
}

if __name__ == "__main__":
    print(CASES[sys.argv[1]](int(sys.argv[2]) * MIB))
