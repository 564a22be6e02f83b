"""A config for searches: `adm` with an adversary in its contrastive loss, which advtext lacks.

`views.adversary=margin` takes `views.margin` off the logit of a view's twin. `input` reweights each
view's terms in the worst direction, by `views.epsilon` times their length, and takes the mean of
the clean and the perturbed loss. This file adds those keys and that loss, for the whole process.

Shape key: B batch, L terms of a view, H code.
"""

import dataclasses
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from adv_core import load_config
from adv_core.config import NOT_NEGATIVE, Key, one_of
from adv_core.state import Aux, Batch, ModelState, Params
from adv_docgan import phases
from adv_docgan.config import KEYS
from adv_lm.losses import with_margin

_KEYS = {
    "views.adversary": Key("none", one_of("none", "margin", "input")),
    "views.margin": Key(1.0, NOT_NEGATIVE, ignored_if=lambda c: c.views.adversary != "margin"),
    "views.epsilon": Key(0.1, NOT_NEGATIVE, ignored_if=lambda c: c.views.adversary != "input"),
}


def adversarial_loss(
    model: Any, config: ConfigDict, params: Params, state: ModelState, batch: Batch, key: Array
) -> tuple[Array, Aux]:
    """`contrastive_loss` for one device, under the config's adversary."""
    views, values_B2L = config.views, batch.rows["values"]
    margin = views.margin if views.adversary == "margin" else 0.0

    def total(values_B2L: Array) -> Array:
        codes_B2H = model.apply({"params": params["model"]}, batch.rows["terms"], values_B2L)
        units_B2H = _unit(codes_B2H - codes_B2H.mean(axis=(0, 1)))
        logits_BB = units_B2H[:, 0] @ units_B2H[:, 1].T / config.model.temperature
        losses_2B = jnp.stack([-jax.nn.log_softmax(x).diagonal() for x in (logits_BB, logits_BB.T)])
        return with_margin(losses_2B, margin).sum() / 2

    loss = total(values_B2L)
    if views.adversary == "input":
        gradient_B2L = jax.lax.stop_gradient(jax.grad(total)(values_B2L)) * (values_B2L != 0)
        radius_B21 = views.epsilon * jnp.linalg.norm(values_B2L, axis=-1, keepdims=True)
        loss = (loss + total(values_B2L + radius_B21 * _unit(gradient_B2L))) / 2
    return loss, Aux(batch.is_real.sum(), state, {})


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1e-12)


def _phase(config: ConfigDict, encoder: Any, bags: Any) -> phases.Fields:
    fields = phases._contrastive(config, encoder, bags)
    loss = functools.partial(adversarial_loss, encoder.model, config)
    return fields | {"objectives": [dataclasses.replace(*fields["objectives"], loss=loss)]}


def get_config(variant: str = "") -> ConfigDict:
    mock.patch.dict(KEYS, _KEYS).start()
    mock.patch.dict(phases._KINDS, contrastive=_phase).start()
    return load_config(f"adm:{variant}")
