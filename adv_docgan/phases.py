"""How each kind of model trains: the fields of its `Phase` that depend on the kind."""

import functools
from typing import Any

import numpy as np
import optax
from ml_collections import ConfigDict

from adv_core.devices.backend import is_cpu, matmul_dtype
from adv_core.display import say
from adv_core.state import Objective, Params
from adv_docgan.bag_of_words import Bags
from adv_docgan.config import model_kind
from adv_docgan.data.batches import BagBatches, PackedBatches, ViewBatches, pair_batch
from adv_docgan.joined import JoinedEncoder
from adv_docgan.models import Generator
from adv_docgan.neighbours import nearest_others
from adv_docgan.objectives import Game, contrastive_loss, docnade_loss, head_loss

Fields = dict[str, Any]

_STEPS_PER_DISPATCH = 10  # which then share their buffers
_MARGIN_PER_WORD = 0.05
_HEAD_RATE, _VECTOR_DROPOUT = 0.01, 0.1


def model_phase(config: ConfigDict, encoder: Any, bags: Bags) -> Fields:
    """Returns the objectives and batches with which a model trains on these documents."""
    return _KINDS[model_kind(config)](config, encoder, bags)


def head_phase(config: ConfigDict, encoder: JoinedEncoder, bags: Bags) -> Fields:
    """Returns those of the head, which trains on neighbours among the joined vectors."""

    def resident(params: Params) -> dict[str, np.ndarray]:
        say("Finding each document's neighbours.")
        joined = encoder.joined(params, bags)
        # A copy teaches nothing, and many would crowd out the true neighbours.
        _, distinct = np.unique(joined.view(f"V{joined[0].nbytes}"), return_index=True)
        joined = joined[np.sort(distinct)]
        neighbours = nearest_others(joined, config.head.neighbours)
        return {"joined": joined, "neighbours": neighbours.astype(np.int32)}

    # A run on `data.vector_column` cannot make a query's vector, so it learns to do without one.
    loss = functools.partial(head_loss, 0.0 if config.model.encoder else _VECTOR_DROPOUT)
    update = optax.adam(optax.linear_schedule(_HEAD_RATE, 0, config.head.steps))
    return {
        "objectives": [Objective(loss, update, ("head",), "head_loss")],
        "batch_at": functools.partial(pair_batch, config.batch_size, config.seed),
        "resident_of": resident,
        "steps_per_dispatch": _STEPS_PER_DISPATCH,
        "is_divisible": False,
    }


def _contrastive(config: ConfigDict, encoder: Any, bags: Bags) -> Fields:
    loss = functools.partial(contrastive_loss, encoder.model, config.model.temperature)
    views = ViewBatches(
        bags.words,
        lambda words: encoder.inputs(bags.with_words(words)),
        (config.model.word_dropout, config.model.corruption),
        config.batch_size,
        config.seed,
    )
    update = _optimizer(config, config.optimizer.weight_decay)
    return {
        "objectives": [Objective(loss, update, ("model",))],
        "batch_at": views.batch_at,
        "steps_per_dispatch": _STEPS_PER_DISPATCH,
        "is_divisible": False,
    }


def _docnade(config: ConfigDict, encoder: Any, bags: Bags) -> Fields:
    model = encoder.model.clone(dtype=matmul_dtype(config.precision))
    update = _optimizer(config, config.optimizer.weight_decay)
    by_row = is_cpu() and not model.tree  # one row's logits fit its cache
    return {
        "objectives": [Objective(functools.partial(docnade_loss, model), update)],
        "batch_at": PackedBatches(encoder.inputs(bags), config.batch_size, config.seed).batch_at,
        "max_rows": 1 if by_row else None,
    }


def _autoencoder(config: ConfigDict, encoder: Any, bags: Bags) -> Fields:
    dtype, margin = matmul_dtype(config.precision), config.adversary.margin
    model = encoder.model.clone(dtype=dtype)
    generator = Generator(model.vocab_size, learned_scale=config.adversary.learned_scale)
    game = Game(
        autoencoder=model,
        generator=generator.clone(sharded=True, dtype=dtype),
        negatives=config.adversary.negatives,
        weighted=config.data.weighting == "tfidf",
        margin=_MARGIN_PER_WORD * model.vocab_size if margin is None else margin,
        corruption=config.model.corruption,
        shared_mask=config.model.shared_mask,
        pull_away=config.adversary.pull_away,
    )
    update = _optimizer(config, config.optimizer.weight_decay)
    players = [Objective(game.discriminator_loss, update, ("model",))]
    if game.negatives == "generator":
        update = _optimizer(config, decay=0.0)
        players.append(Objective(game.generator_loss, update, ("generator",), "generator_loss"))
    dense = BagBatches(encoder.inputs(bags), config.batch_size, config.seed)
    return {
        "objectives": players,
        "batch_at": dense.batch_at,
        "steps_per_dispatch": dense.steps_per_dispatch,
        "resident": dense.resident,
    }


_KINDS = {
    "contrastive": _contrastive,
    "autoencoder": _autoencoder,
    "docnade": _docnade,
    "docnade_tree": _docnade,
}


def _optimizer(config: ConfigDict, decay: float) -> optax.GradientTransformation:
    settings, rate = config.optimizer, config.optimizer.learning_rate
    if settings.schedule == "linear":
        rate = optax.linear_schedule(rate, 0, config.steps)
    direction = optax.scale_by_adam(settings.beta1) if settings.name == "adam" else optax.identity()
    # Without decay the chain has no link for it, as in the checkpoints of such runs.
    shrinking = [optax.add_decayed_weights(decay)] if decay else []
    return optax.chain(direction, *shrinking, optax.scale_by_learning_rate(rate))
