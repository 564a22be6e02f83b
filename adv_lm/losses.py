"""The adversarial softmax of Wang, Gong and Liu (2019), as pure functions.

An adversary may move the target word's output vector w by any δ with ‖δ‖ ≤ ε. Its best move is
δ = −ε·h/‖h‖, which turns the target's logit into w·h − ε‖h‖ and leaves the others alone.

`perturbed_log_softmax` is the readable definition. The four cross-entropies give the same values
without ever holding tokens × vocabulary, and differentiate in reverse mode only. They multiply in
their inputs' type and accumulate in float32 or better. `epsilon` never gets a gradient.

Shape key: N tokens, C tokens of one chunk, K experts, R = C·K, D width, V vocabulary.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

__all__ = [
    "adversarial_cross_entropy",
    "adversarial_cross_entropy_sum",
    "adversarial_mos_cross_entropy",
    "adversarial_mos_cross_entropy_sum",
    "perturbed_log_softmax",
    "relative_epsilon",
    "worst_case_perturbation",
]

# Rows of logits held at once. Fewer rows starve the matrix products; more leave a CPU's cache.
_CPU_CHUNK_ROWS = 256
_ACCELERATOR_CHUNK_ROWS = 2048


def worst_case_perturbation(hidden: Array, epsilon: ArrayLike) -> Array:
    """The δ that lowers (w + δ)·h most: −ε·h/‖h‖, and zero at h = 0. It has no gradient.

    Args:
      hidden: [..., D] context vectors.
      epsilon: the radius, a scalar or broadcast against [...].

    Returns:
      [..., D] perturbations.

    >>> worst_case_perturbation(jnp.array([0.0, -4.0]), 0.5).tolist()
    [-0.0, 0.5]
    """
    hidden = _widen(lax.stop_gradient(hidden))
    epsilon = _broadcast("epsilon", lax.stop_gradient(epsilon), hidden.shape[:-1])
    norm = jnp.linalg.norm(hidden, axis=-1, keepdims=True)
    return -epsilon[..., None] * hidden / jnp.where(norm > 0, norm, 1)


def relative_epsilon(
    hidden: Array, embedding: Array, targets: Array, alpha: ArrayLike, *, gate: bool = True
) -> Array:
    """The radius that the published recipes use: ε = α‖w_target‖. It has no gradient.

    Args:
      hidden: [..., D] context vectors.
      embedding: [V, D] output vectors.
      targets: [...] word ids. For a mixture's [..., K, D] vectors, pass `targets[..., None]`.
      alpha: the radius as a share of the target vector's length.
      gate: give zero where w·h ≤ 0, as the authors' code does.

    Returns:
      [...] radii; NaN for a target outside the vocabulary.

    >>> embedding = jnp.array([[3.0, 4.0], [-1.0, 0.0]])
    >>> relative_epsilon(jnp.ones((2, 2)), embedding, jnp.array([0, 1]), 0.5).tolist()
    [2.5, 0.0]
    """
    targets = jnp.asarray(targets)
    batch_shape = jnp.shape(hidden)[:-1]
    shared_by_experts = targets.shape == (*batch_shape[:-1], 1) and len(batch_shape) > 0
    _check(hidden, embedding, None, targets, targets.shape if shared_by_experts else batch_shape)
    known, targets = _known(targets, len(embedding))
    vectors = _widen(jnp.asarray(embedding)[targets])
    epsilon = _broadcast("alpha", alpha, batch_shape) * jnp.linalg.norm(vectors, axis=-1)
    if gate:
        epsilon = jnp.where(jnp.sum(vectors * hidden, axis=-1) > 0, epsilon, 0)
    return lax.stop_gradient(jnp.where(known, epsilon, jnp.nan))


def perturbed_log_softmax(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    *,
    bias: Array | None = None,
) -> Array:
    """log softmax(W·h + b) after the adversary has moved the target's vector.

    Args:
      hidden: [..., D] context vectors.
      embedding: [V, D] output vectors.
      targets: [...] word ids.
      epsilon: the radius, a scalar or broadcast against [...]. Zero gives the plain softmax.
      bias: [V] output bias.

    Returns:
      [..., V] log-probabilities; NaN for a target outside the vocabulary.

    >>> log_p = perturbed_log_softmax(jnp.array([2.0, 0.0]), jnp.eye(2), jnp.array(0), 1.0)
    >>> jnp.exp(log_p).round(3).tolist()
    [0.5, 0.5]
    """
    _check(hidden, embedding, bias, targets, jnp.shape(hidden)[:-1])
    known, targets = _known(targets, len(embedding))
    logits = _product("...d,vd->...v", hidden, embedding)
    if bias is not None:
        logits += bias
    is_target = targets[..., None] == jnp.arange(len(embedding))
    logits += jnp.where(is_target, _shift(hidden, epsilon)[..., None], 0)
    return jnp.where(known[..., None], jax.nn.log_softmax(logits), jnp.nan)


def adversarial_cross_entropy(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    *,
    bias: Array | None = None,
    label_smoothing: float = 0.0,
) -> Array:
    """Cross-entropy of `perturbed_log_softmax`, fused.

    Args:
      hidden: [..., D] context vectors.
      embedding: [V, D] output vectors.
      targets: [...] word ids.
      epsilon: the radius, a scalar or broadcast against [...]. Zero gives the plain loss.
      bias: [V] output bias.
      label_smoothing: the share of the target's mass that is spread over all V words.

    Returns:
      [...] losses, unreduced; NaN for a target outside the vocabulary.

    >>> loss = adversarial_cross_entropy(jnp.array([2.0, 0.0]), jnp.eye(2), jnp.array(0), 1.0)
    >>> round(float(loss), 4)  # ln 2: the adversary has used up the target's lead
    0.6931
    """
    return _softmax_loss(hidden, embedding, targets, epsilon, None, bias, label_smoothing)


def adversarial_cross_entropy_sum(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array,
    *,
    bias: Array | None = None,
    label_smoothing: float = 0.0,
) -> Array:
    """Σ weights · `adversarial_cross_entropy`, with gradients in three matrix products, not four.

    `weights` is [...] and gets no gradient. A token of weight 0 adds exactly 0 to the value and
    to every gradient, whatever its target.

    >>> targets, weights = jnp.array([0, -100]), jnp.array([1.0, 0.0])
    >>> total = adversarial_cross_entropy_sum(jnp.zeros((2, 2)), jnp.eye(2), targets, 0.1, weights)
    >>> round(float(total), 4)
    0.6931
    """
    weights = jnp.asarray(weights)
    return _softmax_loss(hidden, embedding, targets, epsilon, weights, bias, label_smoothing)


def adversarial_mos_cross_entropy(
    hidden: Array,
    prior_logits: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    *,
    bias: Array | None = None,
) -> Array:
    """−log Σ_k prior_k · p_k(target), with each expert perturbed against its own h_k, fused.

    Args:
      hidden: [..., K, D] the experts' context vectors.
      prior_logits: [..., K] the experts' weights, before their softmax.
      embedding: [V, D] output vectors.
      targets: [...] word ids.
      epsilon: the radius, a scalar or [..., K]. Zero gives the plain Mixture of Softmaxes.
      bias: [V] output bias.

    Returns:
      [...] losses, unreduced; NaN for a target outside the vocabulary.

    >>> experts, prior = 9 * jnp.eye(2), jnp.zeros(2)
    >>> loss = adversarial_mos_cross_entropy(experts, prior, jnp.eye(2), jnp.array(0), 0.0)
    >>> round(float(loss), 4)
    0.6931
    """
    return _mixture_loss(hidden, prior_logits, embedding, targets, epsilon, None, bias)


def adversarial_mos_cross_entropy_sum(
    hidden: Array,
    prior_logits: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array,
    *,
    bias: Array | None = None,
) -> Array:
    """Σ weights · `adversarial_mos_cross_entropy`; see `adversarial_cross_entropy_sum`."""
    weights = jnp.asarray(weights)
    return _mixture_loss(hidden, prior_logits, embedding, targets, epsilon, weights, bias)


def _softmax_loss(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array | None,
    bias: Array | None,
    smoothing: float,
) -> Array:
    """A softmax is a mixture of one expert."""
    _check(hidden, embedding, bias, targets, jnp.shape(hidden)[:-1])
    if not _is_constant_zero(epsilon):
        epsilon = _broadcast("epsilon", epsilon, jnp.shape(targets))[..., None]
    prior_logits = jnp.zeros((*jnp.shape(targets), 1))
    return _mixture_loss(
        hidden[..., None, :], prior_logits, embedding, targets, epsilon, weights, bias, smoothing
    )


def _mixture_loss(
    hidden: Array,
    prior_logits: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array | None,
    bias: Array | None,
    smoothing: float = 0.0,
) -> Array:
    """All that concerns the target word, in plain JAX. Only its rivals need the chunked core."""
    if jnp.ndim(hidden) < 2:
        raise ValueError(f"hidden must be [..., experts, width], not {jnp.shape(hidden)}")
    _check(hidden, embedding, bias, targets, hidden.shape[:-2])
    _check_shape("prior_logits", prior_logits, hidden.shape[:-1])
    if 0 < jnp.ndim(epsilon) < prior_logits.ndim:  # [tokens] could pass for [experts]
        _check_shape("epsilon", epsilon, prior_logits.shape)
    is_plain = _is_constant_zero(epsilon)
    epsilon = _broadcast("epsilon", epsilon, prior_logits.shape)
    known, targets = _known(targets, len(embedding))
    embedding = jnp.asarray(embedding)
    bias = _widen(jnp.zeros(len(embedding), embedding.dtype) if bias is None else bias)
    if weights is not None:
        _check_shape("weights", weights, targets.shape)
        weights = _widen(lax.stop_gradient(weights))
        # 0 · NaN is NaN, so whatever an ignored token holds has to go before it is used.
        used = (weights != 0)[..., None]
        hidden = jnp.where(used[..., None], hidden, 0)
        prior_logits, epsilon = jnp.where(used, prior_logits, 0), jnp.where(used, epsilon, 0)

    shift = 0.0 if is_plain else _shift(hidden, epsilon)
    target_logit = jnp.sum(_widen(hidden) * embedding[targets][..., None, :], axis=-1)
    target_logit += bias[targets][..., None] + shift
    tokens = _Tokens(hidden, target_logit, jax.nn.log_softmax(_widen(prior_logits)), targets)
    tokens = jax.tree.map(lambda x: x.reshape(targets.size, *x.shape[targets.ndim :]), tokens)

    smoothing_loss = jnp.zeros(targets.shape, target_logit.dtype)
    if not _is_constant_zero(smoothing):
        # Smoothing adds s·(target's logit − mean logit), and a mean of logits is linear in W.
        mean_logit = jnp.sum(hidden * _widen(embedding).mean(axis=0), axis=-1)
        mean_logit += bias.mean() + shift / len(embedding)
        smoothing_loss = smoothing * (target_logit - mean_logit)[..., 0]

    if weights is None:
        losses = _fused(*_vary_alike(tokens, embedding, bias)).reshape(targets.shape)
        return jnp.where(known, losses + smoothing_loss, jnp.nan)
    total = _fused_sum(*_vary_alike(tokens, embedding, bias, weights.ravel()))
    total += jnp.sum(weights * smoothing_loss)
    return jnp.where(jnp.all(known | (weights == 0)), total, jnp.nan)


def _is_constant_zero(x: ArrayLike) -> bool:
    """Whether a term can be left out. XLA would compute it, since 0 · NaN is not 0."""
    return isinstance(x, int | float) and x == 0


def _shift(hidden: Array, epsilon: ArrayLike) -> Array:
    """δ·h = −ε‖h‖, with δ held constant."""
    return jnp.sum(worst_case_perturbation(hidden, epsilon) * hidden, axis=-1)


# The chunked core. With r = log Σ exp(logit) over the target's rivals, the target's probability is
# sigmoid(target's logit − r). This keeps every digit of a loss near zero, which 1 − p would not.


class _Tokens(NamedTuple):
    hidden: Array  # [N, K, D]
    target_logit: Array  # [N, K], already perturbed
    log_prior: Array  # [N, K]
    targets: Array  # [N]


def _token_loss(rivals_CK: Array, target_logit_CK: Array, log_prior_CK: Array) -> Array:
    log_p_CK = jax.nn.log_sigmoid(target_logit_CK - rivals_CK)
    return -jax.nn.logsumexp(log_prior_CK + log_p_CK, axis=-1)


def _rivals(chunk: _Tokens, embedding_VD: Array, bias_V: Array) -> tuple[Array, Array, Array]:
    """Returns r as [C, K], and the rivals' softmax as numerators [R, V] and denominators [R]."""
    tokens, experts, width = chunk.hidden.shape
    logits_RV = _product("rd,vd->rv", chunk.hidden.reshape(-1, width), embedding_VD) + bias_V
    is_target_RV = jnp.repeat(chunk.targets, experts)[:, None] == jnp.arange(len(bias_V))
    logits_RV = jnp.where(is_target_RV, jnp.finfo(logits_RV.dtype).min, logits_RV)
    top_R = logits_RV.max(axis=-1)
    exp_RV = jnp.exp(logits_RV - top_R[:, None])
    sum_R = exp_RV.sum(axis=-1)
    return (top_R + jnp.log(sum_R)).reshape(tokens, experts), exp_RV, sum_R


@jax.custom_vjp
def _fused(tokens: _Tokens, embedding_VD: Array, bias_V: Array) -> Array:
    def score(_: None, chunk: _Tokens) -> tuple[None, Array]:
        rivals_CK = _rivals(chunk, embedding_VD, bias_V)[0]
        return None, _token_loss(rivals_CK, chunk.target_logit, chunk.log_prior)

    return _scan_chunks(score, None, tokens, tokens.hidden.shape)[1]


@jax.custom_vjp
def _fused_sum(tokens: _Tokens, embedding_VD: Array, bias_V: Array, weights_N: Array) -> Array:
    return jnp.sum(weights_N * _fused(tokens, embedding_VD, bias_V))


def _sum_and_gradients(
    tokens: _Tokens, embedding_VD: Array, bias_V: Array, weights_N: Array
) -> tuple[Array, tuple[_Tokens, Array, Array]]:
    """Σ weights · loss and its gradients, in one pass that makes each chunk's logits once."""
    dtype = jnp.result_type(tokens.hidden, embedding_VD)

    def learn(sums: tuple[Array, Array], inputs: tuple[_Tokens, Array]) -> tuple[Any, Any]:
        (d_embedding_VD, d_bias_V), (chunk, weights_C) = sums, inputs
        rivals_CK, exp_RV, sum_R = _rivals(chunk, embedding_VD, bias_V)
        loss_C, pull_back = jax.vjp(_token_loss, rivals_CK, chunk.target_logit, chunk.log_prior)
        d_rivals_CK, d_target_CK, d_prior_CK = pull_back(weights_C.astype(loss_C.dtype))
        # The logits' gradient is exp_RV times a factor per row. Scaling the narrow operands
        # instead saves a pass over the wide one.
        scale_R1 = (d_rivals_CK.ravel() / sum_R)[:, None]
        exp_RV = exp_RV.astype(dtype)
        scaled_RD = (scale_R1 * chunk.hidden.reshape(len(sum_R), -1)).astype(dtype)
        d_hidden_RD = scale_R1 * _product("rv,vd->rd", exp_RV, embedding_VD)
        d_embedding_VD += _product("rv,rd->vd", exp_RV, scaled_RD)
        d_bias_V += _product("r,rv->v", scale_R1[:, 0].astype(dtype), exp_RV)
        d_hidden_CKD = d_hidden_RD.reshape(chunk.hidden.shape).astype(chunk.hidden.dtype)
        return (d_embedding_VD, d_bias_V), (loss_C, d_hidden_CKD, d_target_CK, d_prior_CK)

    wide = tokens.target_logit.dtype
    zeros = jnp.zeros_like(embedding_VD, wide), jnp.zeros_like(bias_V, wide)
    (d_embedding_VD, d_bias_V), (loss_N, *d_tokens) = _scan_chunks(
        learn, zeros, (tokens, weights_N), tokens.hidden.shape
    )
    gradients = (
        _Tokens._make([*d_tokens, None]),  # targets have none
        d_embedding_VD.astype(embedding_VD.dtype),
        d_bias_V.astype(bias_V.dtype),
    )
    return jnp.sum(weights_N * loss_N), gradients


def _scale_gradients(gradients: tuple[_Tokens, Array, Array], cotangent: Array) -> tuple[Any, ...]:
    return *jax.tree.map(lambda g: (g * cotangent).astype(g.dtype), gradients), None


def _recompute(inputs: tuple[_Tokens, Array, Array], cotangent_N: Array) -> tuple[Any, ...]:
    return _sum_and_gradients(*inputs, cotangent_N)[1]


_fused.defvjp(lambda *inputs: (_fused(*inputs), inputs), _recompute)
_fused_sum.defvjp(_sum_and_gradients, _scale_gradients)


def _scan_chunks(
    body: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any, shape_NKD: tuple[int, ...]
) -> tuple[Any, Any]:
    """`lax.scan` over equal chunks of the leading axis, the last one padded with zeros."""
    tokens, experts, _ = shape_NKD
    rows = _CPU_CHUNK_ROWS if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_ROWS
    chunks = max(1, math.ceil(tokens / max(1, rows // experts)))
    size = max(1, math.ceil(tokens / chunks))

    def split(x: Array) -> Array:
        padding = [(0, chunks * size - tokens)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(chunks, size, *x.shape[1:])

    carry, outputs = lax.scan(body, carry, jax.tree.map(split, inputs))
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:tokens], outputs)


def _vary_alike(*inputs: Any) -> Any:
    """Under `shard_map`, marks all inputs as varying over the same devices.

    JAX does so for its own operations but not for a custom gradient. The mark's transpose is what
    sums a replicated input's gradient over devices, once and after the chunk loop.
    """

    def axes(x: Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    union = frozenset().union(*map(axes, jax.tree.leaves(inputs)))
    return jax.tree.map(
        lambda x: lax.pcast(x, tuple(union - axes(x)), to="varying") if union - axes(x) else x,
        inputs,
    )


def _product(subscripts: str, left: Array, right: Array) -> Array:
    accumulator = jnp.result_type(left, right, jnp.float32)
    return jnp.einsum(subscripts, left, right, preferred_element_type=accumulator)


def _widen(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.result_type(x, jnp.float32))


def _known(targets: Array, words: int) -> tuple[Array, Array]:
    """Which targets are words, and the targets with the others replaced by word 0."""
    targets = jnp.asarray(targets)
    targets = targets.astype(jnp.promote_types(targets.dtype, jnp.int32))
    known = (targets >= 0) & (targets < words)
    return known, jnp.where(known, targets, 0)


def _check(
    hidden: Array,
    embedding: Array,
    bias: Array | None,
    targets: Array,
    batch_shape: tuple[int, ...],
) -> None:
    if jnp.ndim(embedding) != 2 or jnp.shape(hidden)[-1:] != jnp.shape(embedding)[1:]:
        raise ValueError(
            f"hidden must be [..., D] and embedding [V, D], not {jnp.shape(hidden)} and "
            f"{jnp.shape(embedding)}"
        )
    if not jnp.issubdtype(jnp.result_type(targets), jnp.integer):
        raise ValueError(f"targets must be integer word ids, not {jnp.result_type(targets)}")
    _check_shape("targets", targets, batch_shape)
    if bias is not None:
        _check_shape("bias", bias, (len(embedding),))


def _check_shape(name: str, x: ArrayLike, shape: tuple[int, ...]) -> None:
    if jnp.shape(x) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {jnp.shape(x)}")


def _broadcast(name: str, x: ArrayLike, shape: tuple[int, ...]) -> Array:
    try:
        return jnp.broadcast_to(_widen(x), shape)
    except ValueError:
        raise ValueError(f"{name} must broadcast to shape {shape}, not {jnp.shape(x)}") from None
