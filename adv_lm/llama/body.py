"""A decoder of Llama's design (Touvron et al. 2023), which Mistral and Qwen share.

The layers run under one `scan`, so each of their weights is a stack with the layer as first axis.
The program is then one layer long, and only that layer's weights are cast at a time.

Shape key: B batch, T time, S cached positions, L layers, D width, N query heads, K key and value
heads, H width of a head.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from ml_collections import ConfigDict

from adv_core.config import flatten
from adv_core.devices.backend import has_cudnn_attention, is_cpu
from adv_core.devices.sharding import is_sharded
from adv_core.devices.slices import whole
from adv_core.errors import UserError
from adv_core.noise import Noise
from adv_core.state import LAYER_STACK, Params
from adv_lm.language.body import Body
from adv_lm.transformer.attention import Past, attend, attend_to_past, within_records, written
from adv_lm.transformer.layers import Dense, dropout
from adv_lm.transformer.rotary import Rotary, rotate

_INITIAL_STD = 0.02
_CACHE_PARTS = 4
_PRODUCT = "product"  # marks a dense layer's output, which is dear to compute again


class Cache(NamedTuple):
    """The keys and values of the tokens that have been read."""

    length: Array  # [B]
    past: Past  # keys [B, L, K, H, S] and values [B, L, K, S, H]


class Llama(Body):
    """Pre-norm blocks with RMS norm, rotary positions, grouped queries and a gated MLP.

    Attributes:
      layers: L.
      heads: N.
      key_value_heads: K, each of which serves N / K query heads.
      head_size: H.
      feed_forward: the MLP's inner width.
      context: the most tokens that it reads at once.
      rotary: the positions' frequencies.
      norm_epsilon: what RMS norm adds to the mean square.
      biases: the names of the dense layers that have one. Qwen2 has query, key and value.
      query_key_norm: whether each head's queries and keys are normalised, as in Qwen3.
      sliding_window: the tokens that a query sees, its own among them, as in Mistral; 0 for all.
      rematerialise: whether training keeps only each layer's input, and not its products too.
    """

    layers: int
    heads: int
    key_value_heads: int
    head_size: int
    feed_forward: int
    context: int
    rotary: Rotary = dataclasses.field(default_factory=Rotary)
    norm_epsilon: float = 1e-5
    biases: tuple[str, ...] = ()
    query_key_norm: bool = False
    sliding_window: int = 0
    rematerialise: bool = False

    has_output_bias = False
    separates_records = True
    can_rewind = True
    takes_slices = True

    @nn.compact
    def __call__(
        self,
        inputs_BTD: Array,
        state: Cache | tuple[()],
        length: Array,
        noise: Noise | None,
        segments_BT: Array | None = None,
    ) -> tuple[Array, Cache | tuple[()]]:
        positions_BT, mask_BTS = self._positions_and_mask(inputs_BTD.shape[1], state, segments_BT)
        waves = self.rotary.waves(positions_BT, self.head_size)

        stack = _scanned(Block, self.rematerialise)(self.clone(), name=LAYER_STACK)
        (x, state), _ = stack((inputs_BTD, state), jnp.arange(self.layers), waves, mask_BTS, noise)
        if state:
            state = state._replace(length=state.length + length)
        return _rms_norm(self, "norm", x), state

    @nn.nowrap
    def _positions_and_mask(
        self, steps: int, cache: Cache | tuple[()], segments_BT: Array | None
    ) -> tuple[Array, Array | None]:
        """Returns each token's position, and the keys that it sees. No mask means causal."""
        positions_BT = keys_BS = jnp.arange(steps)[None]
        mask_BTS = None
        if cache:
            positions_BT = cache.length[:, None] + positions_BT
            keys_BS = jnp.arange(cache.past[1].shape[3])[None]
            mask_BTS = keys_BS[:, None] <= positions_BT[..., None]
        elif segments_BT is not None:
            positions_BT, mask_BTS = within_records(segments_BT)
            keys_BS = positions_BT
        if 0 < self.sliding_window < keys_BS.shape[1]:
            ages_BTS = positions_BT[..., None] - keys_BS[:, None]
            is_near_BTS = (ages_BTS >= 0) & (ages_BTS < self.sliding_window)
            mask_BTS = is_near_BTS if mask_BTS is None else mask_BTS & is_near_BTS
        return positions_BT, mask_BTS

    @nn.nowrap
    def max_length(self) -> int:
        return self.context

    @nn.nowrap
    def empty_cache(self, rows: int, length: int) -> Cache:
        values = jnp.zeros((rows, self.layers, self.key_value_heads, length, self.head_size))
        return Cache(jnp.zeros(rows, jnp.int32), (values.mT, values))

    @nn.nowrap
    def activation_bytes(self, length: int) -> int:
        width, heads = self.embedding_size, self.heads + 2 * self.key_value_heads
        products = heads * self.head_size + width + 2 * self.feed_forward
        kept = 4 * width + (0 if self.rematerialise else jnp.dtype(self.dtype).itemsize * products)
        has_cudnn = has_cudnn_attention(self.dtype, self.head_size, length)
        logits = 0 if has_cudnn else self.heads * length
        return self.layers * kept + 4 * 3 * (products + logits)  # and one layer at work

    @staticmethod
    def for_many_calls(params: Params) -> Params:
        if not is_cpu() or is_sharded(params):
            return params
        bits = _as_bits(jax.device_get(params[LAYER_STACK]))  # which copies nothing
        rest = {name: x for name, x in params.items() if name != LAYER_STACK}
        return jax.device_put(optax.tree.cast(rest, jnp.float32) | {LAYER_STACK: bits})

    @staticmethod
    def options(config: ConfigDict) -> dict[str, Any]:
        model = config.model
        return {
            "layers": model.layers,
            "heads": model.heads,
            "key_value_heads": model.key_value_heads or model.heads,
            "head_size": model.embedding_size // model.heads,
            "feed_forward": model.feed_forward or 4 * model.embedding_size,
            "context": model.context or config.window.length,
            "rotary": Rotary.checked(flatten(model.rope), "model.rope"),
            "rematerialise": config.rematerialise,
        } | flatten(model.options)

    @staticmethod
    def check_config(config: ConfigDict) -> None:
        if config.model.pretrained or config.init_from:  # which bring their own sizes
            return
        sizes = Llama.options(config)
        if sizes["heads"] % sizes["key_value_heads"]:
            raise UserError(
                f"model.heads ({sizes['heads']}) must be a multiple of model.key_value_heads "
                f"({sizes['key_value_heads']})."
            )
        if sizes["head_size"] % 2:
            raise UserError(
                "Rotary positions need an even model.embedding_size / model.heads, not "
                f"{sizes['head_size']}."
            )

    @staticmethod
    def multiplies_per_token(config: ConfigDict) -> int:
        width, sizes = config.model.embedding_size, Llama.options(config)
        projections = 2 * (sizes["heads"] + sizes["key_value_heads"]) * width
        attention = 2 * sizes["heads"] * min(config.window.length, sizes["context"])
        mlp = 3 * width * sizes["feed_forward"]
        return sizes["layers"] * (sizes["head_size"] * (projections + attention) + mlp)


class Block(nn.Module):
    """One layer of a `Llama`: self-attention and then the MLP, each added to its input."""

    spec: Llama

    @nn.compact
    def __call__(
        self,
        carry: tuple[Array, Cache | tuple[()]],
        layer: Array,
        waves: tuple[Array, Array],
        mask_BTS: Array | None,
        noise: Noise | None,
    ) -> tuple[tuple[Array, Cache | tuple[()]], None]:
        spec, (x, cache) = self.spec, carry
        if noise is not None:
            noise = Noise(jax.random.fold_in(noise.key, layer), noise.rows)

        y = _rms_norm(spec, "attention_norm", x)
        y, cache = self._attention(y, cache, layer, waves, mask_BTS)
        x += dropout(y, noise, "attention", spec.dropout.hidden)

        y = _rms_norm(spec, "mlp_norm", x)
        gate, up = (self._dense(name, y, spec.feed_forward) for name in ("gate", "up"))
        y = self._dense("down", nn.silu(gate) * up, spec.embedding_size)
        x += dropout(y, noise, "mlp", spec.dropout.hidden)
        return (x, cache), None

    @nn.nowrap
    def _attention(
        self,
        x: Array,
        cache: Cache | tuple[()],
        layer: Array,
        waves: tuple[Array, Array],
        mask_BTS: Array | None,
    ) -> tuple[Array, Cache | tuple[()]]:
        spec, (rows, steps, width) = self.spec, x.shape

        def project(name: str, heads: int) -> Array:
            return self._dense(name, x, heads * spec.head_size).reshape(rows, steps, heads, -1)

        query = project("query", spec.heads)
        key, value = project("key", spec.key_value_heads), project("value", spec.key_value_heads)
        dtype = value.dtype  # of a dense layer's result, which on a CPU is float32
        if spec.query_key_norm:
            query, key = _rms_norm(spec, "query_norm", query), _rms_norm(spec, "key_norm", key)
        query, key = rotate(query, waves), rotate(key, waves)
        if cache:
            assert mask_BTS is not None
            slots_BT = cache.length[:, None] + jnp.arange(steps)
            cache = cache._replace(past=written(cache.past, (key, value), slots_BT, layer))
            y = _attend_to_layer(query, cache, layer, mask_BTS)
            return self._dense("output", y.reshape(rows, steps, -1), width), cache

        has_cudnn = has_cudnn_attention(spec.dtype, spec.head_size, steps, mask_BTS is not None)
        inputs = query.astype(dtype), key.astype(dtype), value
        y = attend(*inputs, mask_BTS, spec.dtype, "cudnn" if has_cudnn else "xla")
        return self._dense("output", y.reshape(rows, steps, -1), width), cache

    @nn.nowrap
    def _dense(self, name: str, x: Array, size: int) -> Array:
        spec, std = self.spec, _INITIAL_STD
        if name in ("output", "down"):  # so that the sum over layers starts at one size
            std /= (2 * spec.layers) ** 0.5
        dense = Dense(size, spec.dtype, nn.initializers.normal(std), name in spec.biases, name=name)
        return checkpoint_name(dense(x), _PRODUCT)


def _attend_to_layer(query_BTNH: Array, cache: Cache, layer: Array, mask_BTS: Array) -> Array:
    """Returns attention to one layer's cache. A CPU copies that out, so only its parts in use."""
    keys, values = cache.past

    def over(size: int) -> Array:
        past = keys[:, layer, :, :, :size], values[:, layer, :, :size]
        return attend_to_past(query_BTNH, past, mask_BTS[..., :size])

    if not is_cpu():
        return over(values.shape[3])
    part = math.ceil(values.shape[3] / _CACHE_PARTS)
    last = cache.length.max() + query_BTNH.shape[1] - 1
    branches = [functools.partial(over, part * (1 + index)) for index in range(_CACHE_PARTS)]
    return lax.switch(last // part, branches)


def _rms_norm(spec: Llama, name: str, x: Array) -> Array:
    return nn.RMSNorm(spec.norm_epsilon, dtype=jnp.float32, name=name)(x)


def _scanned(block: type[Block], rematerialise: bool) -> type[Block]:
    """Returns a module that applies `block` once for each layer, with that layer's variables."""
    kept = () if rematerialise else (_PRODUCT,)
    policy = jax.checkpoint_policies.save_only_these_names(*kept)
    # Under `remat`, so that the backward pass gathers a sharded layer's weights again.
    block = _with_weights(block, lambda weights: whole(_from_bits(weights)))
    stack = nn.scan(
        nn.remat(block, policy=policy, prevent_cse=False),
        variable_axes={True: 0},
        split_rngs={"params": True},
        in_axes=(0, nn.broadcast, nn.broadcast, nn.broadcast),
    )
    return _with_weights(stack, _as_bits)


def _with_weights(module: type[Block], convert: Callable[[Params], Params]) -> type[Block]:
    return nn.map_variables(module, "params", convert, mutable=True)


def _as_bits(weights: Params) -> Params:
    """To slice bfloat16, XLA for a CPU would first widen the whole stack. So it slices the bits."""
    return jax.tree.map(lambda x: x.view(jnp.uint16) if x.dtype == jnp.bfloat16 else x, weights)


def _from_bits(weights: Params) -> Params:
    return jax.tree.map(lambda x: x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x, weights)
