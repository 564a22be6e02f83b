"""The chunked cross-entropy behind `adv_lm.losses`, which never holds tokens × vocabulary.

With r = log Σ exp(logit) over the non-target words, the target's probability is
sigmoid(target's logit − r). This keeps every digit of a loss near zero, which 1 − p would not. The
caller supplies the target's logit, so the adversary needs no code here.

Inputs and gradients are float32 or better.

If the vocabulary is split over an axis, its devices exchange two or three numbers for each row of
logits, and each returns the whole loss. The caller must average those with `lax.pmean`: the
gradients rely on a cotangent that is the same on every device.

Shape key: N tokens, C tokens of one chunk, K experts, R = C·K, D width, V vocabulary.
"""

import dataclasses
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

# Rows of logits held at once. Fewer rows starve the matmuls; more leave a CPU's cache.
_CPU_CHUNK_ROWS = 512
_ACCELERATOR_CHUNK_ROWS = 2048
_VOCABULARY_TILE = 128
_MAX_UNROLLED_CHUNKS = 2

_FLOAT16_TOP = 2.0**15  # the largest power of two that float16 holds

Axis = str | tuple[str, ...] | None


class Tokens(NamedTuple):
    """The loss's inputs for each token. A plain softmax is a mixture with K = 1."""

    hidden: Array  # [N, K, D]
    target_logit: Array  # [N, K], already perturbed
    log_prior: Array  # [N, K]
    targets: Array  # [N], rows of this device's embedding; −1 where another device has the word
    used: Array  # [N], False where `hidden` may hold anything
    z_weight: Array | None = None  # [N, K], of the squared log-normaliser in the loss
    sum_weight: Array | None = None  # [N, K], of the sum of the non-target logits in the loss


@dataclasses.dataclass(frozen=True)
class Options:
    """What is fixed when the loss is compiled.

    Attributes:
      dtype: the type of the matmuls' operands.
      soft_cap: the bound of the non-target logits, if they have one.
      chunk_size: the most tokens whose logits are held at once; None suits the device.
      vocab_axis: the mesh axis over which the vocabulary is split, if it is.
    """

    dtype: DTypeLike
    soft_cap: float | None = None
    chunk_size: int | None = None
    vocab_axis: Axis = None


class _NonTargets(NamedTuple):
    """A chunk's non-target logits, reduced, and what their gradient needs."""

    log_sum_exp: Array  # [C, K], r
    total: Array | None  # [C, K], their sum, if the loss has it
    exp: Array  # [R, V], the numerators of their softmax
    denominator: Array  # [R]
    slope: Array  # [R, V], a logit's derivative by its value before the cap; 0 for no logit


def cross_entropy(tokens: Tokens, embedding_VD: Array, bias_V: Array, options: Options) -> Array:
    """[N] −log Σ_k prior_k · p_k(target). The backward pass computes the logits again."""
    return _losses(options, *vary_alike(tokens, *_aligned(embedding_VD, bias_V)))


def cross_entropy_sum(
    tokens: Tokens, embedding_VD: Array, bias_V: Array, weights_N: Array, options: Options
) -> Array:
    """Σ weights · `cross_entropy`. The forward pass finds the gradients, which saves a matmul."""
    return _weighted_sum(options, *vary_alike(tokens, *_aligned(embedding_VD, bias_V), weights_N))


def capped(logits: Array, soft_cap: float | None) -> Array:
    """cap · tanh(logits / cap), or the logits if there is no cap. A logit of −∞ stays −∞."""
    if soft_cap is None:
        return logits
    return jnp.where(logits == -jnp.inf, -jnp.inf, soft_cap * jnp.tanh(logits / soft_cap))


def matmul(subscripts: str, left: Array, right: Array) -> Array:
    """`jnp.einsum` of two arrays, accumulated in float32 or better.

    Float32 operands follow `jax.default_matmul_precision`, which half ones have no use for.
    """
    dtype = jnp.result_type(left, right)
    product = jnp.einsum(
        subscripts,
        _row_major(left, dtype),
        _row_major(right, dtype),
        precision=lax.Precision.DEFAULT if dtype.itemsize < 4 else None,
        preferred_element_type=jnp.result_type(left, right, jnp.float32),
    )
    return _row_major(product, dtype)


def _row_major(x: Array, dtype: DTypeLike) -> Array:
    """An operand or the result of a matmul in `dtype`, shielded from the transposes around it.

    XLA first picks a CPU's bfloat16 kernel, and then folds those into the matmul. The kernel takes
    no transposed left operand, so the program would fail as it runs.
    """
    if not _is_cpu_bfloat16(dtype):
        return x

    # JAX misreads arrays if a constraint or its gradient is an output of a `jit`, or is under a
    # `vmap` over a later axis. A reshape on each side prevents both, and compiles to nothing.
    def reshaped(x: Array) -> Array:
        return jnp.asarray(x).reshape(1, *x.shape).reshape(x.shape)

    return reshaped(with_layout_constraint(reshaped(x), Layout(tuple(range(x.ndim)))))


def keep_only(keep: Array, x: Array) -> Array:
    """`x`, zeroed along its leading axes where not `keep`.

    0 · NaN is NaN, so whatever an ignored token or word holds has to go before it is used.
    """
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, jnp.ndim(x))), x, 0)


def across(axis: Axis, x: Array, reduce: Callable[..., Array] = lax.psum) -> Array:
    """`x`, reduced over the devices of a mesh axis, if there is one."""
    return x if axis is None else reduce(x, axis)


def _aligned(embedding_VD: Array, bias_V: Array) -> tuple[Array, Array]:
    """For an accelerator's tiles, the vocabulary filled up with words that have no probability."""
    if _is_cpu() or not (padding := -len(bias_V) % _VOCABULARY_TILE):
        return embedding_VD, bias_V
    bias_V = jnp.pad(bias_V, (0, padding), constant_values=-jnp.inf)
    return jnp.pad(embedding_VD, [(0, padding), (0, 0)]), bias_V


def _token_loss(chunk: Tokens, r_CK: Array, total_CK: Array | None) -> Array:
    log_p_CK = jax.nn.log_sigmoid(chunk.target_logit - r_CK)
    loss_C = -jax.nn.logsumexp(chunk.log_prior + log_p_CK, axis=-1)
    if chunk.z_weight is not None:
        loss_C += jnp.sum(chunk.z_weight * jnp.logaddexp(chunk.target_logit, r_CK) ** 2, axis=-1)
    if chunk.sum_weight is not None and total_CK is not None:
        loss_C += jnp.sum(chunk.sum_weight * total_CK, axis=-1)
    return loss_C


def _rows(chunk: Tokens) -> Array:
    """[R, D] the chunk's context vectors."""
    return keep_only(chunk.used, chunk.hidden).reshape(-1, chunk.hidden.shape[-1])


def _non_targets(
    chunk: Tokens, embedding_VD: Array, bias_V: Array, options: Options
) -> _NonTargets:
    shape_CK, soft_cap, axis = chunk.target_logit.shape, options.soft_cap, options.vocab_axis
    logits_RV = capped(matmul("rd,vd->rv", _rows(chunk), embedding_VD) + bias_V, soft_cap)
    is_target_RV = jnp.repeat(chunk.targets, shape_CK[1])[:, None] == jnp.arange(len(bias_V))
    is_logit_RV, total_CK = ~is_target_RV & (bias_V != -jnp.inf), None
    slope_RV = jnp.where(is_logit_RV, 1 - (logits_RV / soft_cap) ** 2 if soft_cap else 1, 0)
    if chunk.sum_weight is not None:
        total_R = jnp.where(is_logit_RV, logits_RV, 0).sum(axis=-1)
        total_CK = across(axis, total_R).reshape(shape_CK)
    # Not −∞: a row's maximum must be finite even if every other word's bias is −∞.
    logits_RV = jnp.where(is_target_RV, jnp.finfo(logits_RV.dtype).min, logits_RV)
    max_R = across(axis, logits_RV.max(axis=-1), lax.pmax)
    exp_RV = jnp.exp(logits_RV - max_R[:, None])
    sum_R = across(axis, exp_RV.sum(axis=-1))
    r_CK = (max_R + jnp.log(sum_R)).reshape(shape_CK)
    return _NonTargets(*vary_alike(r_CK, total_CK, exp_RV, sum_R, slope_RV))


def _logit_gradient(
    others: _NonTargets, d_r_CK: Array, d_total_CK: Array | None, is_capped: bool
) -> tuple[Array, Array]:
    """The non-target logits' gradient, as an [R, V] array within ±1 and an [R] factor per row.

    Applying the factor to the matmuls' narrow operands saves a pass over the wide one.
    """
    scale_R = d_r_CK.ravel() / others.denominator
    if d_total_CK is None:
        return others.exp * others.slope if is_capped else others.exp, scale_R
    bound_R = jnp.abs(scale_R) + jnp.abs(d_total_CK.ravel())
    gradient_RV = others.slope * (scale_R[:, None] * others.exp + d_total_CK.reshape(-1, 1))
    return gradient_RV / jnp.where(bound_R > 0, bound_R, 1)[:, None], bound_R


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(options: Options, tokens: Tokens, embedding_VD: Array, bias_V: Array) -> Array:
    operand_VD = embedding_VD.astype(options.dtype)

    def forward(_: None, chunk: Tokens) -> tuple[None, Array]:
        others = _non_targets(chunk, operand_VD, bias_V, options)
        return None, _token_loss(chunk, others.log_sum_exp, others.total)

    inputs = _with_hidden_in(options.dtype, tokens)
    return scan_chunks(forward, None, inputs, tokens.hidden.shape, options.chunk_size)[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weighted_sum(
    options: Options, tokens: Tokens, embedding_VD: Array, bias_V: Array, weights_N: Array
) -> Array:
    return jnp.sum(weights_N * _losses(options, tokens, embedding_VD, bias_V))


def _sum_and_gradients(
    options: Options, tokens: Tokens, embedding_VD: Array, bias_V: Array, weights_N: Array
) -> tuple[Array, tuple[Tokens, Array, Array]]:
    """Σ weights · loss and its gradients, in one pass that makes each chunk's logits once."""
    dtype, soft_cap = options.dtype, options.soft_cap
    operand_VD = embedding_VD.astype(dtype)

    def forward_and_backward(
        sums: tuple[Array, Array], inputs: tuple[Tokens, Array]
    ) -> tuple[Any, Any]:
        (d_embedding, d_bias_V), (chunk, weights_C) = sums, inputs
        others = _non_targets(chunk, operand_VD, bias_V, options)
        loss_C, pull_back = jax.vjp(_token_loss, chunk, others.log_sum_exp, others.total)
        d_chunk, d_r_CK, d_total_CK = pull_back(weights_C.astype(loss_C.dtype))
        d_logits_RV, scale_R = _logit_gradient(others, d_r_CK, d_total_CK, soft_cap is not None)
        if options.vocab_axis is not None:  # these logits are in every device's copy of the loss
            scale_R *= lax.axis_size(options.vocab_axis)
        half_RV, unit = narrow(d_logits_RV, dtype, largest=1.0)
        d_hidden_RD, d_own = logit_matmul_vjp(_rows(chunk), operand_VD, half_RV, scale_R * unit)
        d_embedding += d_own
        if _is_cpu():  # which would widen the half-precision copy again, for a matmul of one row
            d_bias_V += matmul("r,rv->v", scale_R, d_logits_RV)
        else:
            half_R, unit = narrow(scale_R * unit, dtype)
            d_bias_V += unit * matmul("r,rv->v", half_R, half_RV)
        d_hidden_CKD = d_hidden_RD.reshape(chunk.hidden.shape).astype(tokens.hidden.dtype)
        outputs = loss_C, d_hidden_CKD, d_chunk.target_logit, d_chunk.log_prior
        return (d_embedding, d_bias_V), outputs

    wide = tokens.target_logit.dtype
    zeros = jnp.zeros_like(summing_layout(embedding_VD, dtype), wide), jnp.zeros_like(bias_V, wide)
    (d_embedding, d_bias_V), (loss_N, *d_tokens) = scan_chunks(
        forward_and_backward,
        zeros,
        (_with_hidden_in(dtype, tokens), weights_N),
        tokens.hidden.shape,
        options.chunk_size,
    )
    gradients = (
        Tokens._make([*d_tokens, None, None, None, None]),  # the other fields have none
        summing_layout(d_embedding, dtype).astype(embedding_VD.dtype),
        d_bias_V.astype(bias_V.dtype),
    )
    return jnp.sum(weights_N * loss_N), gradients


def logit_matmul_vjp(
    hidden_RD: Array, operand_VD: Array, d_logits_RV: Array, scale_R: Array
) -> tuple[Array, Array]:
    """The gradients for both operands of hidden · embeddingᵀ, from scale · `d_logits_RV`.

    The embedding's is laid out as `summing_layout` has it.
    """
    d_hidden_RD = scale_R[:, None] * matmul("rv,vd->rd", d_logits_RV, operand_VD)
    scaled_RD, unit = narrow(scale_R[:, None] * hidden_RD, operand_VD.dtype)
    if not _is_cpu_bfloat16(operand_VD.dtype):
        return d_hidden_RD, matmul("rv,rd->vd", d_logits_RV, scaled_RD) * unit
    return d_hidden_RD, matmul("dr,rv->dv", scaled_RD.T, d_logits_RV) * unit


def summing_layout(x: Array, dtype: DTypeLike) -> Array:
    """A [V, D] array in the layout in which the embedding's gradient is summed, or back again.

    A CPU has no bfloat16 matmul of a transposed left operand, and logits are slow to turn.
    """
    return x.T if _is_cpu_bfloat16(dtype) else x


def _is_cpu_bfloat16(dtype: DTypeLike) -> bool:
    return _is_cpu() and dtype == jnp.bfloat16


def _scale_gradients(
    _: Options, gradients: tuple[Tokens, Array, Array], cotangent: Array
) -> tuple[Any, ...]:
    return *jax.tree.map(lambda g: (g * cotangent).astype(g.dtype), gradients), None


def _recompute(
    options: Options, inputs: tuple[Tokens, Array, Array], cotangent_N: Array
) -> tuple[Any, ...]:
    return _sum_and_gradients(options, *inputs, cotangent_N)[1]


_losses.defvjp(lambda options, *inputs: (_losses(options, *inputs), inputs), _recompute)
_weighted_sum.defvjp(_sum_and_gradients, _scale_gradients)


def _with_hidden_in(dtype: DTypeLike, tokens: Tokens) -> Tokens:
    return tokens._replace(hidden=tokens.hidden.astype(dtype))


def narrow(x: Array, dtype: DTypeLike, largest: float | None = None) -> tuple[Array, ArrayLike]:
    """`x` as an array of `dtype` and a unit to multiply it by. `largest` is max |x|, if known.

    float16 holds only 6·10⁻⁸ to 65,504, and a mean over tokens of a softmax over words goes far
    below that. So `x` is moved to the top of that range, whatever the weights and the loss scale.
    """
    if dtype != jnp.float16:
        return x.astype(dtype), 1.0
    unit = (jnp.abs(x).max() if largest is None else largest) / _FLOAT16_TOP
    unit = jnp.maximum(unit, jnp.finfo(x.dtype).tiny)
    return (x / unit).astype(dtype), unit


def scan_chunks(
    body: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    inputs: Any,
    shape_NKD: tuple[int, ...],
    chunk_size: int | None,
) -> tuple[Any, Any]:
    """`lax.scan` over equal chunks of the leading axis, the last one padded with zeros."""
    tokens, experts, _ = shape_NKD
    rows = _CPU_CHUNK_ROWS if _is_cpu() else _ACCELERATOR_CHUNK_ROWS
    chunks = max(1, math.ceil(tokens / (chunk_size or max(1, rows // experts))))
    size = max(1, math.ceil(tokens / chunks))

    def split(x: Array) -> Array:
        padding = [(0, chunks * size - tokens)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(chunks, size, *x.shape[1:])

    scan = _unrolled if not _is_cpu() and chunks <= _MAX_UNROLLED_CHUNKS else lax.scan
    carry, outputs = scan(body, carry, jax.tree.map(split, inputs))
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:tokens], outputs)


def _unrolled(body: Callable[[Any, Any], Any], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """`lax.scan` without a loop's kernels. Barriers keep two chunks from being held at once."""
    outputs: list[Any] = []
    for index in range(len(jax.tree.leaves(inputs)[0])):
        chunk = jax.tree.map(operator.itemgetter(index), inputs)
        if outputs:
            carry, outputs, chunk = lax.optimization_barrier((carry, outputs, chunk))
        carry, output = body(carry, chunk)
        outputs.append(output)
    return carry, jax.tree.map(lambda *xs: jnp.stack(xs), *outputs)


def _is_cpu() -> bool:
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def vary_alike(*inputs: Any) -> Any:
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


def over_devices(
    function: Callable[[Any, Any], Array],
    per_token: Any,
    shared: Any,
    rank: int,
    *,
    is_chunked: bool = False,
    is_sum: bool = False,
) -> Array:
    """`function(per_token, shared)`, with each device of the inputs' mesh taking its own tokens.

    Explicit axes allow neither a gather nor the chunks' reshape. Automatic ones do, but would run
    every chunk on every device. Inside a `shard_map` or `vmap` over a mesh axis, the caller has
    split the tokens already, and JAX cannot compile the gradient of a further split.

    Args:
      function: returns a result for each token or, with `is_sum`, their total.
      per_token: arrays whose first `rank` axes are the tokens'. The result is sharded as the first.
      shared: arrays that every device gets whole.
      rank: the number of the tokens' axes.
      is_chunked: whether `function` loops over chunks, so that automatic axes are split here too.
      is_sum: whether to add up the devices' results.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves((per_token, shared))]
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in types)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    is_nested = bool(mesh.manual_axes) or _vmap_has_mesh_axis()
    mesh_axes = list(mesh.explicit_axes)
    if is_chunked and not is_nested:
        mesh_axes += [name for name in mesh.auto_axes if mesh.shape[name] > 1]
    if not mesh_axes:
        return function(per_token, shared)

    given = types[0].sharding.spec[:rank]
    split = [] if is_nested else _split(types[0].shape, given, mesh_axes, mesh.shape)

    def place(arrays: Any, spec: Any) -> Any:
        if not mesh.explicit_axes:
            return arrays
        explicit = [[x for x in jax.tree.leaves(axes) if x in mesh.explicit_axes] for axes in spec]
        return jax.reshard(arrays, NamedSharding(mesh, P(*map(tuple, explicit))))

    @jax.shard_map(mesh=mesh, in_specs=(P(*split), P()), out_specs=P() if is_sum else P(*split))
    def on_each(per_token: Any, shared: Any) -> Array:
        result = function(per_token, shared)
        return lax.psum(result, sum(split, ())) if is_sum else result

    @jax.jit  # which finds the mesh's devices, even without `jax.set_mesh`
    def on_all(per_token: Any, shared: Any) -> Array:
        inputs = place(per_token, split), place(shared, ())
        result = function(*inputs) if is_nested else on_each(*inputs)
        return result if is_sum else place(result, given)

    return cast(Array, on_all(per_token, shared))


def _split(
    shape: tuple[int, ...], given: Any, mesh_axes: list[str], sizes: Mapping[str, int]
) -> list[tuple[str, ...]]:
    """The mesh axes of each token axis: those `given`, and each other one where it first divides.

    >>> _split((2, 8), [None, "a"], ["a", "b", "c"], {"a": 2, "b": 4, "c": 2})
    [('c',), ('a', 'b')]
    """
    split = [tuple(jax.tree.leaves(axes)) for axes in given]
    for name, index in itertools.product(mesh_axes, range(len(split))):
        pieces = math.prod(sizes[x] for x in (*split[index], name))
        if name not in sum(split, ()) and shape[index] % pieces == 0:
            split[index] += (name,)
    return split


def _vmap_has_mesh_axis() -> bool:
    """Whether a `vmap` around this call runs over a mesh axis. JAX has no public way to ask."""
    axes = getattr(sys.modules.get("jax._src.core"), "get_axis_env", lambda: None)()
    return any(getattr(axes, kind, ()) for kind in ("spmd_axis_names", "explicit_mesh_axis_names"))
