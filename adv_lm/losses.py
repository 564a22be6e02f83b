"""The adversarial softmax of Wang, Gong and Liu (2019), as pure functions.

An adversary may move the target word's output vector w by any δ with ‖δ‖ ≤ ε. Its best move is
δ = −ε·h/‖h‖, which turns the target's logit into w·h − ε‖h‖ and leaves the others alone.

A `margin` is a constant taken off that logit, as if the adversary moved the target's bias. Unlike a
radius, it acts equally hard in any model and does not pull on h. The two drops add up.

`perturbed_log_softmax` is the readable definition. The four cross-entropies give the same values
through `adv_lm.fused`, which never holds tokens × vocabulary, and differentiate in reverse mode
only. They multiply in their inputs' type and accumulate in float32 or better, so a gradient is
rounded to half precision only once, after any loss scale. `epsilon` and `margin` get none.

A word whose bias is −∞ is not in the vocabulary. A token whose target is not in the vocabulary, or
whose `epsilon` or `margin` is NaN, has the value NaN and adds exactly 0 to every gradient, so
`jnp.where` can mask it. One whose target is `ignore_index` has the value 0, and adds 0 to them too.

Under `shard_map`, `vocab_axis` names the mesh axis over which the vocabulary is split. Each device
then passes its own rows of `embedding` and `bias`, and the same tokens, whose targets are ids in
the whole vocabulary. Each gets the whole result.

Shape key: K experts, D width, V vocabulary.
"""

import functools
import math
import numbers
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from adv_lm import fused
from adv_lm.fused import Axis, across, keep_only

__all__ = [
    "adversarial_cross_entropy",
    "adversarial_cross_entropy_sum",
    "adversarial_mos_cross_entropy",
    "adversarial_mos_cross_entropy_sum",
    "margin_epsilon",
    "perturbed_log_softmax",
    "relative_epsilon",
    "with_margin",
    "worst_case_perturbation",
]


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
    hidden: Array,
    embedding: Array,
    targets: Array,
    alpha: ArrayLike,
    *,
    gate: bool = True,
    vocab_axis: Axis = None,
) -> Array:
    """The radius that the published recipes use: ε = α‖w_target‖. It has no gradient.

    Args:
      hidden: [..., D] context vectors.
      embedding: [V, D] output vectors.
      targets: [...] word ids. For a mixture's [..., K, D] vectors, pass `targets[..., None]`.
      alpha: the radius as a share of the target vector's length.
      gate: give zero where w·h ≤ 0, as the authors' code does.
      vocab_axis: the mesh axis over which `embedding` is split, if it is.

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

    def radii(per_token: tuple[Array, Array, Array], embedding: Array) -> Array:
        hidden, targets, alpha = per_token
        known, targets = _known(targets, len(embedding), None, vocab_axis)
        vectors = _widen(_own_rows(embedding, targets, vocab_axis))
        epsilon = alpha * jnp.linalg.norm(vectors, axis=-1)
        if gate:
            epsilon = jnp.where(jnp.sum(vectors * hidden, axis=-1) > 0, epsilon, 0)
        return jnp.where(known, across(vocab_axis, epsilon), jnp.nan)

    inputs = (hidden, targets, _broadcast("alpha", alpha, batch_shape)), embedding
    return fused.over_devices(radii, *lax.stop_gradient(inputs), targets.ndim - shared_by_experts)


def margin_epsilon(hidden: Array, margin: ArrayLike) -> Array:
    """The radius that lowers the target's logit by `margin` nats: ε = margin/‖h‖.

    The radius has no gradient, but a loss under it pulls on log ‖h‖ without bound, which can shrink
    h to zero. The losses' `margin=` gives the same drop with no such pull.

    Args:
      hidden: [..., D] context vectors.
      margin: the drop of the target's logit, a scalar or broadcast against [...].

    Returns:
      [...] radii; zero at h = 0, where no radius has any effect.

    >>> margin_epsilon(jnp.array([[0.0, 4.0], [0.0, 0.0]]), 0.5).tolist()
    [0.125, 0.0]
    """
    norm = jnp.linalg.norm(_widen(lax.stop_gradient(hidden)), axis=-1)
    margin = _broadcast("margin", lax.stop_gradient(margin), norm.shape)
    return margin / jnp.where(norm > 0, norm, jnp.inf)


def with_margin(losses: ArrayLike, margin: ArrayLike) -> Array:
    """Plain cross-entropies, as they would be with `margin` taken off each target's logit.

    The margin d multiplies the odds against the target, e^L − 1, by e^d. So the loss L becomes
    log(1 + (e^L − 1)·e^d), whose derivative runs from e^d for an easy token to 1 for a hard one.
    That does not hold for a loss with label smoothing, or for a mixture's experts.

    Args:
      losses: [...] −log p(target) for each token, from any kernel.
      margin: a scalar or broadcast against [...]. It gets no gradient.

    Returns:
      [...] losses, unreduced, in float32 or better.

    >>> losses = with_margin(jnp.array([0.0, jnp.log(2), 1000.0]), jnp.log(3))
    >>> [round(loss, 3) for loss in losses.tolist()]  # 0, ln 4 and 1000 + ln 3
    [0.0, 1.386, 1001.099]
    """
    losses = _widen(losses)
    margin = _broadcast("margin", lax.stop_gradient(margin), losses.shape).astype(losses.dtype)
    # The odds keep every digit of a loss near 0, and their logarithm cannot overflow.
    has_odds = (losses < 1) & (margin < math.log(jnp.finfo(losses.dtype).max) - 1)
    small, large = jnp.where(has_odds, losses, 0), jnp.where(has_odds, 1, losses)
    odds = jnp.expm1(small) * jnp.exp(jnp.where(has_odds, margin, 0))
    log_odds = large + margin + jnp.log(-jnp.expm1(-large))
    return jnp.where(has_odds, jnp.log1p(odds), jax.nn.softplus(log_odds))


def perturbed_log_softmax(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike = 0.0,
    *,
    margin: ArrayLike = 0.0,
    bias: Array | None = None,
    soft_cap: float | None = None,
) -> Array:
    """log softmax(W·h + b) after the adversary has moved the target's vector.

    Args:
      hidden: [..., D] context vectors.
      embedding: [V, D] output vectors.
      targets: [...] word ids.
      epsilon: the radius, a scalar or broadcast against [...].
      margin: the nats taken off the target's logit, likewise. Two zeros give the plain softmax.
      bias: [V] output bias.
      soft_cap: c, which turns each logit x, after the adversary's move, into c·tanh(x/c).

    Returns:
      [..., V] log-probabilities; NaN for a target outside the vocabulary.

    >>> log_p = perturbed_log_softmax(jnp.array([2.0, 0.0]), jnp.eye(2), jnp.array(0), 1.0)
    >>> jnp.exp(log_p).round(3).tolist()
    [0.5, 0.5]
    """
    _check(hidden, embedding, bias, targets, jnp.shape(hidden)[:-1])
    _check_positive("soft_cap", soft_cap, numbers.Real)
    epsilon = _broadcast("epsilon", epsilon, jnp.shape(targets))
    margin = _broadcast("margin", lax.stop_gradient(margin), jnp.shape(targets))
    definition = functools.partial(_log_softmax, soft_cap)
    per_token = hidden, targets, epsilon, margin
    return fused.over_devices(definition, per_token, (embedding, bias), jnp.ndim(targets))


def _log_softmax(soft_cap: float | None, per_token: Any, shared: Any) -> Array:
    """`perturbed_log_softmax` of one device's tokens."""
    (hidden, targets, epsilon, margin), (embedding, bias) = per_token, shared
    known, targets = _known(targets, len(embedding), bias, None)
    known &= ~jnp.isnan(epsilon) & ~jnp.isnan(margin)
    hidden, epsilon = keep_only(known, hidden), keep_only(known, epsilon)
    logits = fused.matmul("...d,vd->...v", hidden, embedding)
    if bias is not None:
        logits += _widen(bias)
    is_target = targets[..., None] == jnp.arange(len(embedding))
    shift = jnp.sum(worst_case_perturbation(hidden, epsilon) * hidden, axis=-1)  # δ·h = −ε‖h‖
    shift -= keep_only(known, margin)
    logits = fused.capped(logits + jnp.where(is_target, shift[..., None], 0), soft_cap)
    return jnp.where(known[..., None], jax.nn.log_softmax(keep_only(known, logits)), jnp.nan)


def adversarial_cross_entropy(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike = 0.0,
    *,
    margin: ArrayLike = 0.0,
    bias: Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int | None = None,
    soft_cap: float | None = None,
    chunk_size: int | None = None,
    vocab_axis: Axis = None,
) -> Array:
    """Cross-entropy of `perturbed_log_softmax`, fused.

    Args:
      hidden: [..., D] context vectors.
      embedding: [V, D] output vectors.
      targets: [...] word ids.
      epsilon: the radius, a scalar or broadcast against [...].
      margin: the nats taken off the target's logit, likewise. Two zeros give the plain loss.
      bias: [V] output bias.
      label_smoothing: the share of the target's mass that is spread over the whole vocabulary.
      z_loss: the weight of a further term, (log Σ exp(logits))², which keeps the logits small.
      ignore_index: the target that marks padding, such as −100. It may be a word's id.
      soft_cap: c, which turns each logit x, after the adversary's move, into c·tanh(x/c).
      chunk_size: the most tokens whose logits are held at once. None suits the device.
      vocab_axis: the mesh axis over which `embedding` and `bias` are split, if they are.

    Returns:
      [...] losses, unreduced; NaN for a target outside the vocabulary.

    >>> loss = adversarial_cross_entropy(jnp.array([2.0, 0.0]), jnp.eye(2), jnp.array(0), 1.0)
    >>> round(float(loss), 4)  # ln 2: the adversary has used up the target's lead
    0.6931
    """
    options = _Options(
        margin, ignore_index, soft_cap, chunk_size, vocab_axis, label_smoothing, z_loss
    )
    return _softmax_loss(hidden, embedding, targets, epsilon, None, bias, options)


def adversarial_cross_entropy_sum(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array,
    *,
    margin: ArrayLike = 0.0,
    bias: Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int | None = None,
    soft_cap: float | None = None,
    chunk_size: int | None = None,
    vocab_axis: Axis = None,
) -> Array:
    """Σ weights · `adversarial_cross_entropy`, with gradients in three matmuls, not four.

    `weights` is [...] and gets no gradient. A token of weight 0 adds exactly 0 to the value and
    to every gradient, whatever its target.

    >>> targets, weights = jnp.array([0, -100]), jnp.array([1.0, 0.0])
    >>> total = adversarial_cross_entropy_sum(jnp.zeros((2, 2)), jnp.eye(2), targets, 0.1, weights)
    >>> round(float(total), 4)
    0.6931
    """
    options = _Options(
        margin, ignore_index, soft_cap, chunk_size, vocab_axis, label_smoothing, z_loss
    )
    return _softmax_loss(hidden, embedding, targets, epsilon, jnp.asarray(weights), bias, options)


def adversarial_mos_cross_entropy(
    hidden: Array,
    prior_logits: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike = 0.0,
    *,
    margin: ArrayLike = 0.0,
    bias: Array | None = None,
    ignore_index: int | None = None,
    soft_cap: float | None = None,
    chunk_size: int | None = None,
    vocab_axis: Axis = None,
) -> Array:
    """−log Σ_k prior_k · p_k(target), with each expert perturbed against its own h_k, fused.

    Args:
      hidden: [..., K, D] the experts' context vectors.
      prior_logits: [..., K] the experts' weights, before their softmax.
      embedding: [V, D] output vectors.
      targets: [...] word ids.
      epsilon: the radius, a scalar or [..., K].
      margin: the nats taken off each expert's logit of the target: a scalar, [...] or [..., K].
      bias: [V] output bias.
      ignore_index: the target that marks padding, such as −100. It may be a word's id.
      soft_cap: c, which turns each logit x, after the adversary's move, into c·tanh(x/c).
      chunk_size: the most tokens whose K rows of logits are held at once. None suits the device.
      vocab_axis: the mesh axis over which `embedding` and `bias` are split, if they are.

    Returns:
      [...] losses, unreduced; NaN for a target outside the vocabulary.

    >>> experts, prior = 9 * jnp.eye(2), jnp.zeros(2)
    >>> loss = adversarial_mos_cross_entropy(experts, prior, jnp.eye(2), jnp.array(0), 0.0)
    >>> round(float(loss), 4)
    0.6931
    """
    options = _Options(margin, ignore_index, soft_cap, chunk_size, vocab_axis)
    return _mixture_loss(hidden, prior_logits, embedding, targets, epsilon, None, bias, options)


def adversarial_mos_cross_entropy_sum(
    hidden: Array,
    prior_logits: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array,
    *,
    margin: ArrayLike = 0.0,
    bias: Array | None = None,
    ignore_index: int | None = None,
    soft_cap: float | None = None,
    chunk_size: int | None = None,
    vocab_axis: Axis = None,
) -> Array:
    """Σ weights · `adversarial_mos_cross_entropy`; see `adversarial_cross_entropy_sum`."""
    weights = jnp.asarray(weights)
    options = _Options(margin, ignore_index, soft_cap, chunk_size, vocab_axis)
    return _mixture_loss(hidden, prior_logits, embedding, targets, epsilon, weights, bias, options)


class _Options(NamedTuple):
    margin: ArrayLike
    ignore_index: int | None
    soft_cap: float | None
    chunk_size: int | None
    vocab_axis: Axis
    label_smoothing: float = 0.0
    z_loss: float = 0.0


def _softmax_loss(
    hidden: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array | None,
    bias: Array | None,
    options: _Options,
) -> Array:
    """The softmax's loss, as that of a mixture of one expert."""
    _check(hidden, embedding, bias, targets, jnp.shape(hidden)[:-1])
    if not _is_constant_zero(epsilon):
        epsilon = _broadcast("epsilon", epsilon, jnp.shape(targets))[..., None]
    _broadcast("margin", options.margin, jnp.shape(targets))  # only a mixture's has an axis more
    prior_logits = jnp.zeros((*jnp.shape(targets), 1))
    return _mixture_loss(
        hidden[..., None, :], prior_logits, embedding, targets, epsilon, weights, bias, options
    )


def _mixture_loss(
    hidden: Array,
    prior_logits: Array,
    embedding: Array,
    targets: Array,
    epsilon: ArrayLike,
    weights: Array | None,
    bias: Array | None,
    options: _Options,
) -> Array:
    """Checks and widens the inputs, and gives each device its tokens."""
    if jnp.ndim(hidden) < 2:
        raise ValueError(f"hidden must be [..., experts, width], not {jnp.shape(hidden)}")
    _check(hidden, embedding, bias, targets, hidden.shape[:-2])
    _check_shape("prior_logits", prior_logits, hidden.shape[:-1])
    _check_positive("soft_cap", options.soft_cap, numbers.Real)
    _check_positive("chunk_size", options.chunk_size, numbers.Integral)
    if 0 < jnp.ndim(epsilon) < prior_logits.ndim:  # [tokens] could pass for [experts]
        _check_shape("epsilon", epsilon, prior_logits.shape)
    is_plain = _is_constant_zero(epsilon)
    epsilon = _broadcast("epsilon", epsilon, prior_logits.shape)
    margin = lax.stop_gradient(options.margin)
    if jnp.ndim(margin) < prior_logits.ndim:
        margin = _broadcast("margin", margin, jnp.shape(targets))[..., None]
    margin = _broadcast("margin", margin, prior_logits.shape)
    if weights is not None:
        _check_shape("weights", weights, jnp.shape(targets))

    # A gradient is summed in its array's type, and in half precision a frequent word's sum would
    # stop growing. The target and non-target terms also nearly cancel, so each input is widened
    # once, before all its uses. Only the matmuls' operands go back to `dtype`.
    dtype = jnp.result_type(hidden, embedding, float)
    hidden, embedding = _widen(hidden), _widen(embedding)
    bias = jnp.zeros(len(embedding), embedding.dtype) if bias is None else _widen(bias)
    return fused.over_devices(
        functools.partial(_device_loss, options, dtype, is_plain),
        (hidden, prior_logits, targets, epsilon, margin, weights),
        (embedding, bias),
        jnp.ndim(targets),
        is_chunked=True,
        is_sum=weights is not None,
    )


def _device_loss(
    options: _Options, dtype: DTypeLike, is_plain: bool, per_token: Any, shared: Any
) -> Array:
    """The target's logit and label smoothing, in plain JAX. `fused` adds the non-target logits."""
    (hidden, prior_logits, targets, epsilon, margin, weights), (embedding, bias) = per_token, shared
    axis = options.vocab_axis
    hidden, _ = fused.vary_alike(hidden, embedding)  # so that its gradient is exchanged only once
    ignored = jnp.zeros(jnp.shape(targets), bool)
    if options.ignore_index is not None:
        ignored = _as_ids(targets) == options.ignore_index
    known, targets = _known(targets, len(embedding), bias, axis)
    used = known = known & ~ignored & ~jnp.isnan(epsilon + margin).any(axis=-1)
    if weights is not None:
        weights = keep_only(~ignored, _widen(lax.stop_gradient(weights)))
        used &= weights != 0
    prior_logits = _widen(keep_only(used, prior_logits))

    def dot(vectors: Array) -> Array:
        """[..., K] vectors · hidden. Masking `hidden` itself would hold a copy of it."""
        return keep_only(used, jnp.sum(hidden * keep_only(used, vectors), axis=-1))

    shift = 0.0 if is_plain else dot(worst_case_perturbation(hidden, epsilon))
    if not _is_constant_zero(options.margin):
        shift -= keep_only(used, margin)
    target_logit = across(axis, dot(_own_rows(embedding, targets, axis)[..., None, :]))
    target_bias = across(axis, _own_rows(bias, targets, axis))
    target_logit += keep_only(used, target_bias)[..., None] + shift
    target_logit = fused.capped(target_logit, options.soft_cap)
    tokens = fused.Tokens(hidden, target_logit, jax.nn.log_softmax(prior_logits), targets, used)
    if not _is_constant_zero(options.z_loss):
        tokens = tokens._replace(z_weight=jnp.full_like(target_logit, options.z_loss))

    smoothing_loss = jnp.zeros(targets.shape, target_logit.dtype)
    if not _is_constant_zero(smoothing := options.label_smoothing):
        # Smoothing adds s·(target's logit − mean logit).
        is_word = bias != -jnp.inf
        vocab_size = jnp.maximum(across(axis, is_word.sum()), 1)
        if options.soft_cap is None:  # the mean is then linear in W
            mean_D = keep_only(is_word, embedding).sum(axis=0) / vocab_size
            mean_logit = across(axis, dot(jnp.broadcast_to(mean_D, hidden.shape)))
            mean_logit += (across(axis, keep_only(is_word, bias).sum()) + shift) / vocab_size
        else:  # `fused` adds the non-target logits' part of it
            mean_logit, weight = target_logit / vocab_size, -smoothing / vocab_size
            tokens = tokens._replace(sum_weight=jnp.full_like(target_logit, weight))
        smoothing_loss = smoothing * (target_logit - mean_logit)[..., 0]

    tokens = jax.tree.map(lambda x: x.reshape(targets.size, *x.shape[targets.ndim :]), tokens)
    compiled = fused.Options(dtype, options.soft_cap, options.chunk_size, axis)
    if weights is None:
        losses = fused.cross_entropy(tokens, embedding, bias, compiled).reshape(targets.shape)
        losses = keep_only(~ignored, jnp.where(known, losses + smoothing_loss, jnp.nan))
        return across(axis, losses, lax.pmean)
    total = fused.cross_entropy_sum(tokens, embedding, bias, weights.ravel(), compiled)
    total += jnp.sum(weights * smoothing_loss)
    total = jnp.where(jnp.all(known | (weights == 0)), total, jnp.nan)
    return across(axis, total, lax.pmean)


def _is_constant_zero(x: ArrayLike) -> bool:
    """Whether a term can be left out. XLA would compute it, since 0 · NaN is not 0."""
    return isinstance(x, int | float) and x == 0


def _widen(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.result_type(x, jnp.float32))


def _as_ids(targets: Array) -> Array:
    """The targets, in a type that holds −100 and any word's id."""
    return jnp.asarray(targets, jnp.promote_types(jnp.result_type(targets), jnp.int32))


def _known(targets: Array, rows: int, bias: Array | None, axis: Axis) -> tuple[Array, Array]:
    """Which targets are words, and each one's row on this device: −1 if another device has it.

    A target out of range is replaced by word 0.
    """
    targets = _as_ids(targets)
    vocab_size = rows if axis is None else rows * lax.axis_size(axis)
    known = (targets >= 0) & (targets < vocab_size)
    targets = jnp.where(known, targets, 0)
    if axis is not None:
        targets = jnp.where(targets // rows == lax.axis_index(axis), targets % rows, -1)
    if bias is not None:
        known &= across(axis, _own_rows(bias, targets, axis)) != -jnp.inf
    return known, targets


def _own_rows(table: Array, ids: Array, axis: Axis) -> Array:
    """`table[ids]`, and zeros for the words that another device has."""
    rows = _look_up(table, ids)
    return rows if axis is None else keep_only(ids >= 0, rows)


def _look_up(table: Array, ids: Array) -> Array:
    """`table[ids]`, sharded as the ids are. Under `vmap`, explicit axes need to be told so."""
    sharding = jax.typeof(ids).sharding
    out_sharding = sharding if sharding.mesh.are_all_axes_explicit else None
    return jnp.asarray(table).at[ids].get(out_sharding=out_sharding)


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


def _check_positive(name: str, x: Any, kind: type) -> None:
    if x is not None and not (isinstance(x, kind) and 0 < cast(float, x) < math.inf):
        wanted = "whole number" if kind is numbers.Integral else "number"
        raise ValueError(f"{name} must be None or a Python {wanted} above 0, not {x!r}")


def _check_shape(name: str, x: ArrayLike, shape: tuple[int, ...]) -> None:
    if jnp.shape(x) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {jnp.shape(x)}")


def _broadcast(name: str, x: ArrayLike, shape: tuple[int, ...]) -> Array:
    try:
        return jnp.broadcast_to(_widen(x), shape)
    except ValueError:
        raise ValueError(f"{name} must broadcast to shape {shape}, not {jnp.shape(x)}") from None
