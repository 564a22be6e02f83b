"""The optimisers that both softmax models train with."""

from typing import Any

import jax
import optax

from adv_core.state import Params, layer_axes
from adv_lm.muon import muon

# Each row is a token's or a position's own, so Muon's argument does not apply.
_TABLES = ("embedding", "output_embedding", "positions")


def build_optimizer(
    name: str,
    schedule: optax.Schedule,
    weight_decay: float,
    b2: float,
    decays_vectors: bool = True,
    clip_norm: float | None = None,
    beside_muon: optax.GradientTransformation | None = None,
) -> optax.GradientTransformation:
    """Any clipping, then "sgd", "adam", "adamw", or "muon" with AdamW where Muon does not apply.

    "sgd" and "adam" add the decay to the gradient. Adam then scales it up where gradients are
    small, which holds back rare words' vectors. `b2` and `decays_vectors` are for either Adam.
    Any `beside_muon` takes the place of Muon's AdamW. Stored checkpoints fix how links are nested.
    """
    links = [] if clip_norm is None else [optax.clip_by_global_norm(clip_norm)]
    if name == "sgd":
        return optax.chain(*links, optax.add_decayed_weights(weight_decay), optax.sgd(schedule))
    mask = None if decays_vectors else _matrices
    if name == "adam":
        decay = optax.add_decayed_weights(weight_decay, mask)
        return optax.chain(*links, decay, optax.adam(schedule, b2=b2))
    update = optax.adamw(schedule, b2=b2, weight_decay=weight_decay, mask=mask)
    if name == "muon":
        parts = {"muon": muon(schedule, weight_decay), "adamw": beside_muon or update}
        update = optax.partition(parts, _labels)
    return optax.chain(*links, update) if links else update


def _matrices(params: Params) -> Params:
    return jax.tree.map_with_path(lambda path, x: layer_axes(path, x) > 1, params)


def _labels(params: Params) -> Params:
    def label(path: tuple[Any, ...], x: jax.Array) -> str:
        return "muon" if layer_axes(path, x) == 2 and path[-1].key not in _TABLES else "adamw"

    return jax.tree.map_with_path(label, params)
