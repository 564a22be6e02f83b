"""Sharded weights as a loss sees them: each device has a slice, and gathers a weight to use it.

This is fully sharded data parallelism (Rajbhandari et al. 2020, stage 3). The gradient of a gather
is a reduce-scatter, so a weight's gradient is summed and sliced as soon as it is known.
Only sampling leaves this to the compiler, since for a single token it is cheaper to divide the
matmul than to gather.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from flax.core import meta
from jax import Array, lax


class Slice(struct.PyTreeNode, meta.AxisMetadata[Array]):
    """One device's part of a weight, under `shard_map`. Flax's `param` gives it whole.

    Attributes:
      value: the part.
      axis: the one that is divided, counted from the end, since a `scan` takes the first away.
      axis_name: the mesh's.
    """

    value: Array
    axis: int = struct.field(pytree_node=False)
    axis_name: str = struct.field(pytree_node=False)

    def unbox(self) -> Array:
        """The whole weight."""
        axis = self.value.ndim + self.axis
        return lax.all_gather(self.value, self.axis_name, axis=axis, tiled=True)

    def replace_boxed(self, val: Any) -> Any:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self


def is_slice(x: Any) -> bool:
    """Whether this is a `Slice`."""
    return isinstance(x, Slice)


def has_slices(tree: Any) -> bool:
    """Whether a tree holds any `Slice`."""
    return any(map(is_slice, jax.tree.leaves(tree, is_leaf=is_slice)))


def whole(tree: Any) -> Any:
    """A tree with each `Slice` gathered."""
    return jax.tree.map(lambda x: x.unbox() if is_slice(x) else x, tree, is_leaf=is_slice)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def call_gathered(layer: Callable[..., Any], weights: Any, *inputs: Any) -> Any:
    """`layer(whole(weights), *inputs)`, with the weights whole only while it runs.

    They are gathered once the first input is known. The backward pass gathers them again, and
    repeats as much of the layer as its gradient needs.
    """
    return layer(whole(_after(inputs, weights)), *inputs)


def _call_backward(layer: Callable[..., Any], saved: tuple[Any, ...], d_outputs: Any) -> Any:
    weights, *inputs = saved
    weights = _after(d_outputs, weights)
    _, pull_back = jax.vjp(lambda own, *xs: layer(whole(own), *xs), weights, *inputs)
    return pull_back(d_outputs)


call_gathered.defvjp(lambda layer, *xs: (call_gathered(layer, *xs), xs), _call_backward)


def _after(earlier: Any, tree: Any) -> Any:
    """The same tree, which XLA cannot have before the first array of `earlier`.

    Left to itself, it gathers all layers at the start. On a CPU, a barrier does not stop that.
    """
    first = jax.tree.leaves(earlier)[0].ravel()[0]
    never = (first < 0) & (first > 0)
    return jax.tree.map(lambda x: jnp.where(never, 0, x), tree)


def takes_slices(loss: Any) -> bool:
    """Whether a loss gathers its own weights. It says so by an attribute of this name."""
    return getattr(loss, "takes_slices", False)


def as_taken_by(loss: Any, params: Any) -> Any:
    """The weights for a loss: all gathered at once, unless it takes slices."""
    return params if takes_slices(loss) else whole(params)
