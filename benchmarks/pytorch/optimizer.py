"""The language models' optimiser."""

from collections.abc import Callable

import torch
from ml_collections import ConfigDict
from torch import nn


def clipped_update(weights: list[nn.Parameter], settings: ConfigDict) -> Callable[[float], None]:
    """Clips the gradients, takes a fused step at a multiple of the rate, and clears them."""
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(weights, weight_decay=settings.weight_decay, fused=True)
    else:
        groups = [
            {"params": [w for w in weights if w.ndim == rank], "weight_decay": decay}
            for rank, decay in ((2, settings.weight_decay), (1, 0.0))
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    steps = 0

    def update(rate_scale: float) -> None:
        nonlocal steps
        steps += 1
        nn.utils.clip_grad_norm_(weights, settings.clip_norm, foreach=True)
        warm = min(1, steps / (settings.warmup_steps + 1))
        for group in optimizer.param_groups:
            group["lr"] = settings.learning_rate * warm * rate_scale
        optimizer.step()
        optimizer.zero_grad()

    return update
