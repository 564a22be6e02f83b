"""PyTorch's side of each case of steps."""

from typing import Any

import numpy as np
import torch

from benchmarks.cases import Outcome, Round, Workload
from benchmarks.pytorch import documents, gpt, head, lstm, transformer

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def start(workload: Workload, is_half: bool = False, compiles: bool = False) -> Round:
    """Returns a round of the workload's batches."""
    config, kind = workload.config, workload.case.kind
    if _DEVICE == "cuda":  # on a CPU, a default device would only slow every call
        torch.backends.cudnn.allow_tf32 = is_half
        torch.set_default_device(_DEVICE)
    batches = [_tensors(batch) for batch in workload.batches]
    shapes = {batch["target"].shape for batch in batches if "target" in batch}
    wrap = head.Wrap(_DEVICE, is_half, compiles, is_dynamic=len(shapes) > 1)
    step = _maker(config, kind)(config, _tensors(workload.params), wrap)

    def run() -> Outcome:
        losses, counts = zip(*map(step, batches), strict=True)
        means = torch.stack(losses).flatten().tolist()
        outputs = [float(np.mean(means))] if kind == "dynamic" else means[:2]
        return Outcome(outputs, float(sum(counts)))

    return run


def _maker(config: Any, kind: str) -> Any:
    if kind != "training":
        return {"dynamic": lstm.dynamic, "loss": head.alone}[kind]
    if config.task == "translation":
        return transformer.training
    if config.task == "documents":
        return documents.game if config.model.kind == "autoencoder" else documents.contrastive
    if config.model.body == "llama":
        from benchmarks.pytorch import pretrained  # slow to import

        return pretrained.training
    return gpt.training if config.model.body == "transformer" else lstm.training


def _tensors(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _tensors(value) for name, value in tree.items()}
    if isinstance(tree, np.ndarray):
        return torch.tensor(tree, dtype=torch.long if tree.dtype.kind == "i" else torch.float)
    return tree
