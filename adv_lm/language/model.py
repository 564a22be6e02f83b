"""A language model: embeddings around any body, and a softmax or a mixture of softmaxes.

The model stops at the context vectors; `adv_lm.losses` multiplies them by the output embedding.
The mixture is that of Yang et al. (2018).

Shape key: B batch, T time, D embedding, H hidden, K experts, V vocabulary.
"""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from ml_collections import ConfigDict

from adv_core.devices.matmul import matmul
from adv_core.devices.slices import whole
from adv_core.errors import UserError
from adv_core.noise import Noise
from adv_core.state import Params
from adv_lm.head import UNTIED
from adv_lm.language.body import Body, Dropout, State, locked_dropout, uniform
from adv_lm.language.config import TRANSFORMERS
from adv_lm.language.registry import find_body
from adv_lm.lora import ADAPTERS, Lora


class Features(NamedTuple):
    """The model's outputs for a window. A plain softmax is a mixture with K = 1."""

    hidden: Array  # [B, T, K, D]
    prior_logits: Array  # [B, T, K]
    last_layer: Array  # [B, T, H], before output dropout
    dropped_last_layer: Array  # [B, T, H]
    state: State  # the body's, after the last real step

    def scored(self, window: Mapping[str, Array]) -> tuple[Array, ...]:
        """`hidden`, `prior_logits`, and a window's targets and weights, where it is `scored`."""
        arrays = self.hidden, self.prior_logits, window["targets"], window["weights"]
        if "scored" not in window:
            return arrays
        return tuple(jax.vmap(operator.getitem)(x, window["scored"]) for x in arrays)


class LanguageModel(nn.Module):
    """A body between input and output embeddings.

    Attributes:
      body: the body's class.
      vocab_size: V.
      embedding_size: D.
      layer_sizes: passed to the body.
      experts: K; 1 is the plain softmax.
      options: the values of the body's own fields, by name.
      record_start: the token that every record is read after, if the text is one of records.
      record_end: the token that ends a record, if that is another. It is read as the next's start.
      dropout: the rates used in training.
      input_noise: σ of the Gaussian noise added to input embeddings in training.
      dtype: the type of matmuls' operands. Weights, states and sums stay float32.
      tied: whether the input embedding is also the output embedding.
      lora: the adapters that the parameters have, if any.
    """

    body: type[Body]
    vocab_size: int
    embedding_size: int
    layer_sizes: tuple[int, ...]
    experts: int = 1
    options: tuple[tuple[str, Any], ...] = ()
    dropout: Dropout = Dropout()
    input_noise: float = 0.0
    dtype: DTypeLike = jnp.float32
    record_start: int | None = None
    tied: bool = True
    record_end: int | None = None
    lora: Lora | None = None

    @classmethod
    def from_config(
        cls,
        config: ConfigDict,
        vocab_size: int,
        record_start: int | None = None,
        record_end: int | None = None,
    ) -> Self:
        """The config's model as it is evaluated: in float32, with no dropout or noise."""
        model, body = config.model, find_body(config.model.body)
        options = body.options(config)
        known = {f.name for f in dataclasses.fields(body)} - Body.__dataclass_fields__.keys()
        unknown = sorted(options.keys() - known)
        if unknown:
            raise UserError(
                f"model.options.{unknown[0]} is not a field of the body {model.body}, which has "
                f"{', '.join(sorted(known)) or 'none of its own'}."
            )
        if config.lora.rank and model.body not in TRANSFORMERS:
            raise UserError(f"lora.rank is for a Transformer, and this model is {model.body}.")
        sizes = vocab_size, model.embedding_size, model.layer_sizes, model.experts
        return cls(
            body,
            *sizes,
            options=tuple(sorted(options.items())),
            tied=model.tied,
            lora=Lora.of(config),
            record_start=record_start,
            record_end=None if record_end == record_start else record_end,
        )

    @nn.nowrap
    def initial_state(self, rows: int) -> State:
        """The body's state before any text."""
        return self._make_body(parent=None).initial_state(rows)

    @nn.nowrap
    def empty_cache(self, rows: int, length: int) -> State:
        """The body's state to sample from."""
        return self._make_body(parent=None).empty_cache(rows, length)

    @property
    def max_length(self) -> int | None:
        """The length of the body's sliding window; None for a body that carries a state."""
        return self._make_body(parent=None).max_length()

    @property
    def overlap(self) -> int:
        """How many tokens of one sliding window the next one reads again."""
        return (self.max_length or 0) // 2

    @nn.nowrap
    def row_bytes(self, length: int) -> int:
        """Roughly what training keeps for the backward pass, for one row of a window."""
        head = 20 * self.experts * self.embedding_size
        return length * (self._make_body(parent=None).activation_bytes(length) + head)

    @nn.nowrap
    def segments(self, tokens_BT: Array) -> Array:
        """[B, T] a number for each stretch of a row that the body reads by itself."""
        if self.record_start is None or not self.body.separates_records:
            return jnp.zeros_like(tokens_BT, jnp.int32)
        return jnp.cumsum(self._with_starts(tokens_BT) == self.record_start, axis=1)

    @nn.nowrap
    def initial_params(self, key: Array) -> Params:
        """Untrained weights."""
        # Two rows, so that a state which lacks a batch axis cannot pass for one row.
        params = self.init(key, jnp.zeros((2, 1), jnp.int32), self.initial_state(2))["params"]
        return self.lora.added_to(params, key) if self.lora else params

    @nn.nowrap
    def read(self, params: Params, *arguments: Any, **keywords: Any) -> Features:
        """Applies the model with these parameters."""
        variables = {"params": params if self.body.takes_slices else whole(params)}
        if self.lora:
            variables[ADAPTERS] = self.lora.variables(params)
        return cast(Features, self.apply(variables, *arguments, **keywords))

    @nn.compact
    def __call__(
        self,
        tokens_BT: Array,
        state: State,
        length: ArrayLike | None = None,
        noise: Noise | None = None,
        offsets_BTD: Array | None = None,
        segments_BT: Array | None = None,
    ) -> Features:
        """Reads a window whose first `length` steps are real. Without `noise`, drops nothing.

        Any `offsets_BTD` are added to the input embeddings, as the input noise is. Any
        `segments_BT` say which record each token is in, in place of the tokens that start records.
        """
        rates = self.dropout
        embedding_VD = self.param("embedding", uniform(0.1), (self.vocab_size, self.embedding_size))
        if not self.tied:
            self.param(UNTIED, uniform(0.1), embedding_VD.shape)
        if self.body.has_output_bias:
            self.param("output_bias", nn.initializers.zeros, (self.vocab_size,))

        if not jax.tree.leaves(state):  # a prompt is read as it is
            tokens_BT = self._with_starts(tokens_BT)
        x = embedding_VD[tokens_BT].astype(jnp.float32)
        if noise is not None:
            x *= noise.shared_mask("word", rates.word, (self.vocab_size, 1))[tokens_BT]
            if self.input_noise:
                x += self.input_noise * noise.normal("input noise", x.shape[1:])
        if offsets_BTD is not None:
            x += offsets_BTD
        x = locked_dropout(x, noise, "input 0", rates.input)

        body = self._make_body(parent=self)
        nn.share_scope(self, body)  # its weights lie beside the embedding, as stored runs have them
        # A sample starts with no record before it, so training should not lean on one either.
        records = {}
        if segments_BT is None and self.record_start is not None:
            segments_BT = 1 + self.segments(tokens_BT)
        if segments_BT is not None and body.separates_records:
            records["segments_BT"] = segments_BT
        length = jnp.asarray(x.shape[1] if length is None else length)
        result = body(x, state, length, noise, **records)
        x, new_state = self._checked(result, x, state)
        dropped = locked_dropout(x, noise, "output", rates.output)

        if self.experts == 1:
            return Features(
                dropped[:, :, None], jnp.zeros((*x.shape[:2], 1)), x, dropped, new_state
            )
        init = uniform(x.shape[-1] ** -0.5)
        latent_shape = (self.experts, self.embedding_size)
        prior = self.param("prior", init, (x.shape[-1], self.experts))
        latent = self.param("latent", init, (x.shape[-1], self.experts * self.embedding_size))
        latent_bias = self.param("latent_bias", init, latent.shape[1:])
        hidden = jnp.tanh(matmul(dropped, latent, self.dtype) + latent_bias)
        hidden_BTKD = hidden.reshape(*x.shape[:2], *latent_shape)
        hidden_BTKD = locked_dropout(hidden_BTKD, noise, "latent", rates.latent)
        return Features(hidden_BTKD, matmul(dropped, prior, self.dtype), x, dropped, new_state)

    @nn.nowrap
    def _with_starts(self, tokens_BT: Array) -> Array:
        if self.record_start is None or self.record_end is None:
            return tokens_BT
        return jnp.where(tokens_BT == self.record_end, self.record_start, tokens_BT)

    @nn.nowrap
    def _make_body(self, parent: nn.Module | None) -> Body:
        shared = self.embedding_size, self.layer_sizes, self.dropout, self.dtype
        return self.body(*shared, **dict(self.options), parent=parent)

    @nn.nowrap
    def _checked(self, result: Any, inputs_BTD: Array, state: State) -> tuple[Array, State]:
        """A body's outputs in float32 and its state in the types it had, if their shapes fit."""
        name, (rows, steps, width) = self.body.__name__, inputs_BTD.shape
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError(f"{name} must return a pair: its outputs and its next state.")
        outputs, new_state = result
        shape: tuple[int, ...] = getattr(outputs, "shape", ())
        if len(shape) != 3 or shape[:2] != (rows, steps):
            raise UserError(
                f"{name} must first return outputs of shape [batch={rows}, time={steps}, width], "
                f"not {_shapes(outputs)}."
            )
        if self.experts == 1 and shape[2] != width:
            raise UserError(
                f"The outputs of {name} go to the softmax, so they must be as wide as "
                f"model.embedding_size ({width}), not {shape[2]}."
            )
        if any(jnp.shape(x)[:1] != (rows,) for x in jax.tree.leaves(state)):
            raise UserError(
                f"Each array of {name}'s state must be [batch={rows}, ...], not {_shapes(state)}."
            )
        if _shapes(new_state) != _shapes(state):
            raise UserError(
                f"{name} must return a state like the one it was given, {_shapes(state)}, not "
                f"{_shapes(new_state)}."
            )
        new_state = jax.tree.map(lambda new, old: new.astype(old.dtype), new_state, state)
        return outputs.astype(jnp.float32), new_state


def _shapes(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)
