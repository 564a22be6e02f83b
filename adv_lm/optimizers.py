"""The adaptive optimisers that both softmax models can train with."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from adv_core.state import Params

# Each row is a token's or a position's own, so Muon's argument does not apply.
_TABLES = ("embedding", "output_embedding", "positions")
_MUON_RMS = 0.2  # about that of Adam's updates, so that the two share one learning rate


def adaptive_optimizer(
    name: str,
    schedule: optax.Schedule,
    b2: float,
    weight_decay: float,
    decay_mask: Callable[[Params], Params] | None = None,
) -> optax.GradientTransformation:
    """AdamW or, by the name "muon", Muon on the hidden matrices and AdamW on the rest.

    Muon (Jordan et al. 2024) replaces a matrix's momentum by the nearest orthogonal matrix.
    """
    adamw = optax.adamw(schedule, b2=b2, weight_decay=weight_decay, mask=decay_mask)
    if name == "adamw":
        return adamw
    muon = optax.contrib.muon(schedule, weight_decay=weight_decay, consistent_rms=_MUON_RMS)
    return optax.partition({"muon": muon, "adamw": adamw}, _labels)


def _labels(params: Params) -> Params:
    def label(path: tuple[Any, ...], x: jax.Array) -> str:
        return "muon" if x.ndim == 2 and path[-1].key not in _TABLES else "adamw"

    return jax.tree.map_with_path(label, params)
