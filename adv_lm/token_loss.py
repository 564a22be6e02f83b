"""What a softmax model hands its loss, and a user's loss around that.

Shape key: B batch, T time, K experts, D width, V vocabulary.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from ml_collections import ConfigDict

from adv_core.devices.backend import is_cpu
from adv_core.errors import UserError, place_in
from adv_lm import losses
from adv_lm.registry import find_loss

Totals = dict[str, Array]  # metrics, each summed over the tokens
_Loss = Callable[..., Array]

_TAKEN = re.compile(r"step|loss|cross_entropy|skipped_steps|(valid|adversary)_.*|.*_per_second")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokens:
    """One device's share of a batch, at the output layer.

    Attributes:
      hidden: [B, T, D] context vectors after dropout, or a mixture's [B, T, K, D].
      prior_logits: [B, T, K] a mixture's weights before their softmax; otherwise None.
      embedding: [V, D] output vectors.
      bias: [V] output bias. For a user's loss, a model that has none gives zeros.
      targets: [B, T] the ids to predict.
      weights: [B, T], 0 for padding.
      counts: [V] how often each id is a target in the training data; set for a user's loss.
      step: the number of steps before this one.
      softmax_dtype: the type of the operands of the matmuls in `cross_entropy`.
      label_smoothing: the config's.
      chunk_size: the fused loss's.
    """

    hidden: Array
    prior_logits: Array | None = None
    embedding: Array
    bias: Array | None
    targets: Array
    weights: Array
    counts: Array | None = None
    step: Array | None = None
    softmax_dtype: DTypeLike = jnp.float32
    label_smoothing: float = 0.0
    chunk_size: int | None = None

    @property
    def dtype(self) -> DTypeLike:
        """The type for a user's own matmuls. On a CPU, some in bfloat16 fail as they run."""
        return jnp.float32 if is_cpu() else self.softmax_dtype

    def cross_entropy(self, epsilon: ArrayLike = 0.0, margin: ArrayLike = 0.0) -> Array:
        """[B, T] the model's fused loss under a radius and a margin, which get no gradient.

        Each is a scalar or [B, T] or, for a mixture's experts, [B, T, K].
        """
        softmax, mixture = losses.adversarial_cross_entropy, losses.adversarial_mos_cross_entropy
        return self._fused(softmax, mixture, epsilon, margin)

    def cross_entropy_sum(self, epsilon: ArrayLike = 0.0, margin: ArrayLike = 0.0) -> Array:
        """Σ weights · `cross_entropy`, in three matmuls and not four."""
        softmax = functools.partial(losses.adversarial_cross_entropy_sum, weights=self.weights)
        mixture = functools.partial(losses.adversarial_mos_cross_entropy_sum, weights=self.weights)
        return self._fused(softmax, mixture, epsilon, margin)

    def _fused(
        self, softmax: _Loss, mixture: _Loss, epsilon: ArrayLike, margin: ArrayLike
    ) -> Array:
        hidden, embedding = (x.astype(self.softmax_dtype) for x in (self.hidden, self.embedding))
        options = {"margin": margin, "bias": self.bias, "chunk_size": self.chunk_size}
        if self.prior_logits is None:
            options["label_smoothing"] = self.label_smoothing
            return softmax(hidden, embedding, self.targets, epsilon, **options)
        if 0 < jnp.ndim(epsilon) <= self.targets.ndim:  # one radius for all of a token's experts
            epsilon = jnp.expand_dims(epsilon, -1)
        return mixture(hidden, self.prior_logits, embedding, self.targets, epsilon, **options)


class TokenLoss(Protocol):
    """A loss at the output layer: `adv_lm.adversary.Adversary`, or an `OwnLoss`."""

    def __call__(self, tokens: Tokens) -> tuple[Array, Totals]:
        """The loss and the metrics, summed over the tokens."""


@dataclasses.dataclass(frozen=True, eq=False)
class OwnLoss:
    """A registered function with its options, and the training data's counts."""

    name: str
    function: functools.partial[Any]
    counts: np.ndarray

    @classmethod
    def of(cls, config: ConfigDict, counts_V: np.ndarray) -> Self:
        """The loss that a config names."""
        name, options = config.loss.name, config.loss.options.to_dict()
        return cls(name, functools.partial(find_loss(name, options), **options), counts_V)

    def __call__(self, tokens: Tokens) -> tuple[Array, Totals]:
        is_real = tokens.weights != 0
        # Padding gets a target that occurs, so that 1 / count cannot put NaN into a gradient.
        targets = jnp.where(is_real, tokens.targets, int(self.counts.argmax()))
        bias = jnp.zeros(len(self.counts)) if tokens.bias is None else tokens.bias
        counts = jnp.asarray(self.counts, jnp.float32)
        tokens = dataclasses.replace(tokens, targets=targets, bias=bias, counts=counts)

        result = self.function(tokens)
        is_pair = isinstance(result, tuple) and len(result) == 2
        losses_BT, metrics = result if is_pair else (result, {})
        self._check_result(losses_BT, metrics, targets.shape)

        def total(values_BT: ArrayLike) -> Array:
            values_BT = jnp.asarray(values_BT, jnp.float32)
            return jnp.sum(tokens.weights * jnp.where(is_real, values_BT, 0))

        return total(losses_BT), {name: total(values) for name, values in metrics.items()}

    def check(self, shape_BT: tuple[int, int], width: int, experts: int = 1) -> None:
        """Raises `UserError` unless the loss and its gradient can be compiled. It runs nothing."""
        shape_BTK = shape_BT if experts == 1 else (*shape_BT, experts)

        def total(scale: Array) -> Array:
            tokens = Tokens(
                hidden=jnp.full((*shape_BTK, width), scale),
                prior_logits=None if experts == 1 else jnp.full(shape_BTK, scale),
                embedding=jnp.full((len(self.counts), width), scale),
                bias=None,
                targets=jnp.zeros(shape_BT, jnp.int32),
                weights=jnp.ones(shape_BT),
                step=jnp.int32(scale),
            )
            return self(tokens)[0]

        try:
            jax.eval_shape(jax.grad(total), jnp.float32(1))
        except UserError:
            raise
        except Exception as error:  # the function is the user's code
            file = inspect.unwrap(self.function.func).__code__.co_filename
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise UserError(f"The loss {self.name} ({place_in(file, error)}): {cause}") from error

    def _check_result(self, losses_BT: Any, metrics: Any, shape: tuple[int, ...]) -> None:
        found = getattr(losses_BT, "shape", type(losses_BT).__name__)
        if found != shape or not jnp.issubdtype(losses_BT.dtype, jnp.floating):
            raise UserError(
                f"The loss {self.name} must return a float for each token, in the shape of "
                f"tokens.targets, {shape}. It returned {found}."
            )
        if not isinstance(metrics, Mapping):
            raise UserError(f"The metrics of the loss {self.name} must be a dict.")
        for name, values in metrics.items():
            if not isinstance(name, str) or _TAKEN.fullmatch(name):
                raise UserError(f"The loss {self.name} cannot log {name!r}. Choose another name.")
            if jnp.shape(values) not in ((), shape):
                raise UserError(
                    f"The metric {name} of the loss {self.name} must be a scalar or have the shape "
                    f"of tokens.targets, {shape}, not {jnp.shape(values)}."
                )
