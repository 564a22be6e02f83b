"""PyTorch's side of each case."""

import timeit
from typing import Any

import numpy as np
import torch

from benchmarks.cases import Outcome, Round, Workload
from benchmarks.pytorch import documents, gpt, head, lstm, transformer

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_STEPS = {"lstm": lstm, "translation": transformer, "documents": documents}


def start(workload: Workload, variant: str) -> Round:
    """`variant` is "eager" or "compiled"."""
    config, kind = workload.config, workload.case.kind
    is_half = _DEVICE == "cuda" and config.precision != "float32" and kind in ("step", "loss")
    torch.backends.cudnn.allow_tf32 = is_half
    torch.set_default_device(_DEVICE)

    def wrap(forward: Any) -> Any:
        forward = torch.compile(forward) if variant == "compiled" else forward
        return torch.autocast(_DEVICE, torch.bfloat16, enabled=is_half)(forward)

    model = gpt if config.model.get("body") == "transformer" else _STEPS[config.task]
    makers = {"step": model.training, "dynamic": lstm.dynamic, "loss": head.alone}
    makers["sampling"] = gpt.sampling
    step = makers[kind](config, _tensors(workload.params), wrap)
    batches = [_tensors(batch) for batch in workload.batches]

    def run() -> Outcome:
        losses, counts = zip(*map(step, batches), strict=True)
        means = torch.stack(losses).flatten().tolist()
        return Outcome([float(np.mean(means))] if kind == "dynamic" else means, float(sum(counts)))

    return run


def peak_flops(size: int) -> float:
    """The best rate of a large square matmul, in the type that training uses."""
    x = torch.ones(size, size, device=_DEVICE).to(
        torch.float if _DEVICE == "cpu" else torch.bfloat16
    )
    return 2 * size**3 / min(timeit.repeat(lambda: (x @ x)[0, 0].item(), number=1))


def device() -> tuple[str, int | None]:
    """The device's name and, unless it is a CPU, the most bytes that it has held."""
    if _DEVICE == "cpu":
        return _DEVICE, None
    return torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()


def _tensors(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _tensors(value) for name, value in tree.items()}
    if isinstance(tree, np.ndarray):
        return torch.tensor(tree, dtype=torch.long if tree.dtype.kind == "i" else torch.float)
    return tree
