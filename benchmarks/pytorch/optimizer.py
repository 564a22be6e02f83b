"""The softmax models' optimisers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_TABLES = ("embedding", "positions")  # which Muon leaves to AdamW


def make_update(model: nn.Module, config: Any) -> Callable[[float], None]:
    """Returns what clips the gradients, steps at a multiple of the rate, and clears them."""
    settings, translates = config.optimizer, config.task == "translation"
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    rest, decay = list(weights.values()), settings.weight_decay
    optimizers: list[Any] = []
    if settings.name == "muon":
        hidden = {k: w for k, w in weights.items() if w.ndim == 2 and not k.endswith(_TABLES)}
        rest = [w for name, w in weights.items() if name not in hidden]
        muon = torch.optim.Muon(hidden.values(), weight_decay=decay, adjust_lr_fn="match_rms_adamw")
        optimizers.append(muon)
    if settings.name == "sgd":
        optimizers.append(torch.optim.SGD(rest, weight_decay=decay, fused=True))
    else:
        groups = [
            {"params": [w for w in rest if w.ndim == rank], "weight_decay": own}
            for rank, own in ((2, decay), (1, decay if translates else 0.0))
        ]
        betas = 0.9, 0.98 if translates else 0.99
        adam = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
        optimizers.append(adam(groups, betas=betas, fused=True))
    steps, warmup = 0, settings.warmup_steps + (0 if translates else 1)

    def update(rate_scale: float) -> None:
        nonlocal steps
        steps += 1
        if not translates:
            nn.utils.clip_grad_norm_(weights.values(), settings.clip_norm, foreach=True)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = settings.learning_rate * min(1, steps / warmup) * rate_scale
            optimizer.step()
            optimizer.zero_grad()

    return update
