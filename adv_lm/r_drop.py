"""R-Drop (Liang et al. 2021): two dropout passes over a batch, and a penalty where they disagree.

With p and q the two passes' distributions, each after the adversary's move, a token's loss is

    (cross-entropy(p) + cross-entropy(q)) / 2 + α · (KL(p‖q) + KL(q‖p)) / 4,

which is half of the paper's, so that α = 0 leaves the mean cross-entropy. As in `adv_lm.fused`, the
forward pass finds the gradients chunk by chunk. Both terms share each chunk's logits, since a
penalty beside the fused cross-entropy would double the matmuls.

Shape key: N tokens, C tokens of one chunk, 2 passes, D width, V vocabulary.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from adv_lm.fused import (
    keep_only,
    logit_matmul_vjp,
    matmul,
    narrow,
    scan_chunks,
    summing_layout,
    vary_alike,
)
from adv_lm.losses import worst_case_perturbation


class _Tokens(NamedTuple):
    hidden: Array  # [N, 2, D]
    shift: Array  # [N, 2], what the adversary adds to the target's logit
    targets: Array  # [N]
    weights: Array  # [N]


@dataclasses.dataclass(frozen=True)
class _Options:
    dtype: DTypeLike  # of the matmuls' operands
    alpha: float
    label_smoothing: float
    chunk_size: int | None


def r_drop_loss_sum(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array,
    *,
    alpha: float,
    margin: float = 0.0,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
) -> Array:
    """Σ weights · loss. A token of weight 0 adds exactly 0 to the value and to every gradient.

    Args:
      hidden: [..., 2, D] the context vectors of the two passes.
      embedding: [V, D] output vectors.
      targets: [...] word ids, all of them in the vocabulary.
      epsilon: the adversary's radius, a scalar or [..., 2].
      weights: [...], which get no gradient.
      alpha: the weight of the disagreement, as the paper has it.
      margin: the nats taken off the target's logit in both passes.
      label_smoothing: the share of the target's mass that is spread over the whole vocabulary.
      chunk_size: the most rows of logits held at once, two for each token. None suits the device.
    """
    dtype = jnp.result_type(hidden, embedding)
    wide, is_used = jnp.result_type(dtype, jnp.float32), weights != 0
    hidden = keep_only(is_used, hidden).astype(wide)
    epsilon = keep_only(is_used, jnp.broadcast_to(epsilon, hidden.shape[:-1]))
    shift = jnp.sum(worst_case_perturbation(hidden, epsilon) * hidden, axis=-1) - margin
    tokens = jax.tree.map(
        lambda x: x.reshape(targets.size, *x.shape[targets.ndim :]),
        _Tokens(hidden, shift, targets, weights.astype(wide)),
    )
    options = _Options(dtype, alpha, label_smoothing, chunk_size and max(1, chunk_size // 2))
    return _weighted_sum(options, *vary_alike(tokens, embedding.astype(wide)))


def _loss_and_logit_gradients(
    options: _Options, first_CV: Array, second_CV: Array, is_target_CV: Array
) -> tuple[Array, list[Array]]:
    """From the two passes' logits, the [C] losses and their gradient for each pass."""
    smoothing, weight = options.label_smoothing, options.alpha / 4
    wanted_CV = jnp.where(is_target_CV, 1 - smoothing, 0) + smoothing / is_target_CV.shape[1]

    def one_pass(logits_CV: Array, lead_CV: Array) -> tuple[Array, Array, Array]:
        logits_CV -= logits_CV.max(axis=-1, keepdims=True)
        exp_CV = jnp.exp(logits_CV)
        sum_C = exp_CV.sum(axis=-1)
        cross_entropy_C = jnp.log(sum_C) - jnp.sum(wanted_CV * logits_CV, axis=-1)
        # The normalisers cancel in the two divergences' sum, which leaves each pass's mean lead.
        mean_lead_C = jnp.sum(exp_CV * lead_CV, axis=-1) / sum_C
        p_CV = exp_CV / sum_C[:, None]
        own_CV = p_CV * (0.5 + weight * (1 + lead_CV - mean_lead_C[:, None])) - wanted_CV / 2
        return cross_entropy_C / 2 + weight * mean_lead_C, p_CV, own_CV

    first_loss_C, p_CV, d_first_CV = one_pass(first_CV, first_CV - second_CV)
    second_loss_C, q_CV, d_second_CV = one_pass(second_CV, second_CV - first_CV)
    return first_loss_C + second_loss_C, [d_first_CV - weight * q_CV, d_second_CV - weight * p_CV]


def _sum_and_gradients(
    options: _Options, tokens: _Tokens, embedding_VD: Array
) -> tuple[Array, tuple[_Tokens, Array]]:
    dtype, operand_VD = options.dtype, embedding_VD.astype(options.dtype)

    def forward_and_backward(d_embedding: Array, chunk: _Tokens) -> tuple[Array, Any]:
        is_target_CV = chunk.targets[:, None] == jnp.arange(len(operand_VD))
        passes = jnp.unstack(chunk.hidden, axis=1)
        first_CV, second_CV = (
            matmul("cd,vd->cv", hidden_CD.astype(dtype), operand_VD)
            + jnp.where(is_target_CV, shift_C[:, None], 0)
            for hidden_CD, shift_C in zip(passes, chunk.shift.T, strict=True)
        )
        loss_C, d_logits = _loss_and_logit_gradients(options, first_CV, second_CV, is_target_CV)
        d_hidden, d_shift = [], []
        for hidden_CD, d_logits_CV in zip(passes, d_logits, strict=True):
            d_shift.append(chunk.weights * d_logits_CV[jnp.arange(len(loss_C)), chunk.targets])
            narrow_CV, unit = narrow(d_logits_CV, dtype)
            d_hidden_CD, d_own = logit_matmul_vjp(
                hidden_CD, operand_VD, narrow_CV, chunk.weights * unit
            )
            d_hidden.append(d_hidden_CD)
            d_embedding += d_own
        return d_embedding, (loss_C, jnp.stack(d_hidden, axis=1), jnp.stack(d_shift, axis=1))

    d_embedding, (loss_N, *d_tokens) = scan_chunks(
        forward_and_backward,
        jnp.zeros_like(summing_layout(embedding_VD, dtype)),
        tokens,
        tokens.hidden.shape,
        options.chunk_size,
    )
    gradients = _Tokens._make([*d_tokens, None, None]), summing_layout(d_embedding, dtype)
    return jnp.sum(tokens.weights * loss_N), gradients


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_sum(options: _Options, tokens: _Tokens, embedding_VD: Array) -> Array:
    return _sum_and_gradients(options, tokens, embedding_VD)[0]


_weighted_sum.defvjp(
    _sum_and_gradients, lambda _, gradients, scale: jax.tree.map(lambda g: g * scale, gradients)
)
