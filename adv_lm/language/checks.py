"""Checks on a user's body, for the mistakes that would otherwise only show as a wrong number."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adv_core.devices.backend import float32_matmuls
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.state import Params, shape_mismatch, shapes_of
from adv_core.workdir.folder import RunFolder
from adv_lm.language.model import Features, LanguageModel
from adv_lm.language.registry import source_hash

_ROWS, _LENGTH, _PADDED_LENGTH = 2, 3, 5


def check_causal(model: LanguageModel) -> None:
    """Refuses a body whose outputs see later tokens, or whose state sees padding."""

    @jax.jit
    def read_twice(key: Array) -> tuple[Features, Features]:
        params, state = model.initial_params(key), model.initial_state(_ROWS)
        tokens = jnp.arange(_ROWS * _PADDED_LENGTH).reshape(_ROWS, -1) % model.vocab_size
        with float32_matmuls():
            short = model.read(params, tokens[:, :_LENGTH], state, _LENGTH)
            return short, model.read(params, tokens, state, _LENGTH)

    short, padded = jax.device_get(read_twice(jax.random.key(0)))
    name = model.body.__name__
    if not _is_close(short.last_layer, padded.last_layer[:, :_LENGTH]):
        raise UserError(f"The outputs of {name} depend on later tokens, which it is to predict.")
    if not jax.tree.all(jax.tree.map(_is_close, short.state, padded.state)):
        raise UserError(
            f"The state that {name} returns depends on padding. Return the state after the first "
            "`length` positions; nn.RNN does so when given seq_lengths."
        )


def check_cache(model: LanguageModel) -> None:
    """Refuses a sliding-window body that reads differently token by token, as sampling does."""

    @jax.jit
    def read_twice(key: Array) -> tuple[Array, Array]:
        params, cache = model.initial_params(key), model.empty_cache(1, _LENGTH)
        tokens = jnp.arange(_LENGTH)[None] % model.vocab_size
        with float32_matmuls():
            whole = model.read(params, tokens, model.initial_state(1))
            last = model.read(
                params, tokens[:, -1:], model.read(params, tokens[:, :-1], cache).state
            )
        return whole.last_layer[:, -1:], last.last_layer

    if model.max_length and not _is_close(*jax.device_get(read_twice(jax.random.key(0)))):
        raise UserError(
            f"{model.body.__name__} has a max_length, but forgets earlier tokens when it reads one "
            "at a time. Define empty_cache, and keep in that state what later tokens need."
        )


def check_stored(model: LanguageModel, params: Params, folder: RunFolder) -> None:
    """Refuses a run's weights unless the model makes their like, and warns of an edited body."""
    mismatch = shape_mismatch(params, shapes_of(model.initial_params))
    if mismatch:
        raise UserError(
            f"{model.body.__name__} does not fit the weights in {folder.name}: {mismatch}. Give as "
            "--config the version of the file that the run trained with."
        )
    manifest = folder.manifest()
    if manifest and "model.body" in manifest.dependencies:
        now = source_hash(manifest.settings["model.body"])
        if now and now != manifest.dependencies["model.body"]:
            say(f"Warning: the body's code has changed since {folder.name} was trained.")


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
    tolerance = 1e-3 * np.abs(one).max(initial=0, where=np.isfinite(one))
    return np.allclose(one, other, rtol=0, atol=tolerance, equal_nan=True)
