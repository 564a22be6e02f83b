"""Multi-head attention, over a whole sequence or step by step with a key-value cache.

Shape key: B rows, T queries (K in a cached step), L keys, N heads, H width of a head.
"""

import functools
import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from adv_core.devices.backend import is_cpu, matmul_precision, without_mask_gradient
from adv_core.devices.matmul import matmul, operand, product
from adv_lm.transformer import layers

KeysAndValues = tuple[Array, Array]  # each [B, L, N, H]
Past = tuple[Array, Array]  # keys [B, N, H, L] and values [B, N, L, H], as the matmuls take them

XAVIER_OVER_ROOT_2 = nn.initializers.variance_scaling(0.5, "fan_avg", "uniform")
_MIN_BLOCK, _MAX_BLOCKS = 64, 4  # of queries; each block is compiled apart


def empty_past(rows: int, length: int, width: int, heads: int) -> Past:
    """One layer's key-value cache, with room for `length` positions."""
    values_BNLH = jnp.zeros((rows, heads, length, width // heads))
    return values_BNLH.mT, values_BNLH


def as_past(keys_and_values: KeysAndValues) -> Past:
    """Keys and values in a cache's layout, which `attend` would copy them into at every step."""
    keys_BNLH, values_BNLH = (x.swapaxes(1, 2) for x in keys_and_values)
    return keys_BNLH.mT, values_BNLH


def written(past: Past, new: KeysAndValues, slots_BK: Array, *layer: Array) -> Past:
    """Returns a cache with new keys and values. A stack of caches has its `layer` as second axis.

    A slot past the cache's end is dropped.
    """
    rows, every = (jnp.arange(len(slots_BK))[:, None], *layer), slice(None)
    keys = past[0].at[*rows, every, every, slots_BK].set(new[0], mode="drop", unique_indices=True)
    values = past[1].at[*rows, every, slots_BK].set(new[1], mode="drop", unique_indices=True)
    return keys, values


def attend_to_past(query_BKNH: Array, past: Past, mask_BKL: Array) -> Array:
    """Returns [B, K, N, H] attention to a cache, whose heads may each serve a group of queries."""
    (rows, _, heads, size), groups = query_BKNH.shape, past[0].shape[1]
    query_BNKH = query_BKNH.swapaxes(1, 2) * size**-0.5
    mask = jnp.tile(mask_BKL[:, None], (1, 1, heads // groups, 1))
    y = _attend_by_head(query_BNKH.reshape(rows, groups, -1, size), past, mask)
    return y.reshape(query_BNKH.shape).swapaxes(1, 2)


def within_records(segments_BT: Array) -> tuple[Array, Array]:
    """Returns each token's position in its record, and the causal mask that keeps records apart.

    Segments count up along a row. Segment 0, if there is one, is a start that its records share.

    >>> positions, mask = within_records(jnp.array([[0, 1, 1, 2, 2]]))
    >>> positions.tolist(), mask[0, 4].tolist()
    ([[0, 1, 2, 1, 2]], [True, False, False, True, True])
    """
    keys_B1T = segments_BT[:, None, :]
    mask_BTT = jnp.tril((segments_BT[..., None] == keys_B1T) | (keys_B1T == 0))
    return mask_BTT.sum(axis=-1) - 1, mask_BTT


def attend(
    query_BTNH: Array,
    key: Array,
    value: Array,
    mask_BTL: Array | None,
    dtype: DTypeLike,
    implementation: Literal["xla", "cudnn"],
) -> Array:
    """Returns [B, T, N, H] attention, by the device's fastest path. No mask means causal.

    Keys and values may have fewer heads than N. Each then serves a group of consecutive queries.
    """
    inputs = query_BTNH, key, value
    general = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    with jax.default_matmul_precision(matmul_precision(dtype).name.lower()):
        if is_cpu() and value.dtype == jnp.float32 and implementation == "xla":
            if key.shape[2] == query_BTNH.shape[2]:
                return cpu_attention(*inputs, mask_BTL, dtype)
            return _grouped_cpu_attention(*inputs, mask_BTL, dtype)
        if mask_BTL is None:
            return general(*inputs, is_causal=True)
        with without_mask_gradient():
            return general(*inputs, mask=mask_BTL[:, None])


def cpu_attention(
    query_BTNH: Array,
    key_BLNH: Array,
    value_BLNH: Array,
    mask_BTL: Array | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Array:
    """`dot_product_attention` with fewer passes over the logits. No mask means causal.

    Causal queries go in blocks, each of which skips the keys after it.
    """
    steps, size = query_BTNH.shape[1], query_BTNH.shape[3]
    query, key, value = (x.swapaxes(1, 2) for x in (query_BTNH * size**-0.5, key_BLNH, value_BLNH))

    def attend(query: Array, keys: int, mask: Array) -> Array:
        return _attend_by_head(query, (key[:, :, :keys].mT, value[:, :, :keys]), mask, dtype)

    if mask_BTL is not None:
        return attend(query, key.shape[2], mask_BTL[:, None]).swapaxes(1, 2)
    block, outputs = max(_MIN_BLOCK, math.ceil(steps / _MAX_BLOCKS)), []
    for start in range(0, steps, block):
        end = min(start + block, steps)
        outputs.append(attend(query[:, :, start:end], end, jnp.tri(end - start, end, start, bool)))
    return jnp.concatenate(outputs, axis=2).swapaxes(1, 2)


def _attend_by_head(
    scaled_query_BNTH: Array, past: Past, mask: Array, dtype: DTypeLike = jnp.float32
) -> Array:
    """Returns [B, N, T, H] attention."""
    keys_BNHL, values_BNLH = past
    logits = matmul(scaled_query_BNTH, keys_BNHL, dtype)
    logits = jnp.where(mask, logits, jnp.finfo(logits.dtype).min / 2)
    return _softmax_times(logits, values_BNLH, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _softmax_times(logits_BNTL: Array, values_BNLH: Array, dtype: DTypeLike) -> Array:
    """softmax(logits) · values. The division is left until after the matmul."""
    return _softmax_forward(logits_BNTL, values_BNLH, dtype)[0]


def _softmax_forward(
    logits_BNTL: Array, values_BNLH: Array, dtype: DTypeLike
) -> tuple[Array, tuple]:
    exp_BNTL = operand(jnp.exp(logits_BNTL - logits_BNTL.max(axis=-1, keepdims=True)), dtype)
    sum_BNT1 = exp_BNTL.sum(axis=-1, keepdims=True, dtype=logits_BNTL.dtype)
    y_BNTH = product(exp_BNTL, values_BNLH, dtype) / sum_BNT1
    return y_BNTH, (exp_BNTL, sum_BNT1, values_BNLH, y_BNTH)


def _softmax_backward(dtype: DTypeLike, saved: tuple, d_y_BNTH: Array) -> tuple[Array, Array]:
    """Both terms of a logit's gradient take the same rounded numbers, so that a row sums to 0."""
    exp_BNTL, sum_BNT1, values_BNLH, y_BNTH = saved
    d_BNTH = operand(d_y_BNTH / sum_BNT1, dtype)
    mean_BNT1 = jnp.sum(d_BNTH * y_BNTH, axis=-1, keepdims=True)
    d_logits_BNTL = exp_BNTL * (product(d_BNTH, values_BNLH, dtype, over=(1, 1)) - mean_BNT1)
    return d_logits_BNTL, product(exp_BNTL, d_BNTH, dtype, over=(0, 0))


_softmax_times.defvjp(_softmax_forward, _softmax_backward)


def _grouped_cpu_attention(
    query_BTNH: Array, key: Array, value: Array, mask_BTL: Array | None, dtype: DTypeLike
) -> Array:
    """`cpu_attention` with each group's queries end to end, as one head's longer sequence."""
    rows, steps, heads, size = query_BTNH.shape
    groups, group_size = key.shape[2], heads // key.shape[2]
    if mask_BTL is None:
        mask_BTL = jnp.tri(steps, dtype=bool)[None]
    query = query_BTNH.reshape(rows, steps, groups, group_size, size).transpose(0, 3, 1, 2, 4)
    mask = jnp.tile(mask_BTL, (1, group_size, 1))
    y = cpu_attention(query.reshape(rows, -1, groups, size), key, value, mask, dtype)
    return y.reshape(query.shape).transpose(0, 2, 3, 1, 4).reshape(query_BTNH.shape)


class Attention(nn.Module):
    """Multi-head attention. The caller's mask says which keys a query sees: at least one."""

    width: int
    heads: int
    dtype: DTypeLike = jnp.float32  # of the matmuls' operands
    implementation: Literal["xla", "cudnn"] = "xla"
    projection_init: nn.initializers.Initializer = XAVIER_OVER_ROOT_2
    output_init: nn.initializers.Initializer = layers.XAVIER

    def setup(self) -> None:
        width, dtype = self.width, self.dtype
        # A key's bias would add the same to all of a query's logits, so there is none.
        self.query, self.key, self.value = (
            layers.Dense(width, dtype, self.projection_init, use_bias)
            for use_bias in (True, False, True)
        )
        self.output = layers.Dense(width, dtype, self.output_init)

    def project(self, x: Array) -> KeysAndValues:
        """The keys and values of a sequence."""
        return self._split(self.key(x)), self._split(self.value(x))

    def __call__(self, x: Array, keys_and_values: KeysAndValues, mask_BTL: Array | None) -> Array:
        """Attends from x to the keys and values that the mask allows. No mask means causal."""
        query = self._split(self.query(x))
        y = attend(query, *keys_and_values, mask_BTL, self.dtype, self.implementation)
        return self.output(y.reshape(x.shape))

    def recall(self, x: Array, past: Past, mask_BKL: Array) -> Array:
        """Attends from x to the part of a cache that the mask allows."""
        y_BKNH = attend_to_past(self._split(self.query(x)), past, mask_BKL)
        return self.output(y_BKNH.reshape(x.shape))

    def extend(
        self, x: Array, past: Past, slots_BK: Array, mask_BKL: Array | None
    ) -> tuple[Array, Past]:
        """Writes x's keys and values into a cache's slots, and attends. No mask means causal."""
        past = written(past, self.project(x), slots_BK)
        if mask_BKL is None:
            mask_BKL = jnp.arange(past[1].shape[2]) <= slots_BK[..., None]
        return self.recall(x, past, mask_BKL), past

    def _split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], self.heads, -1)
