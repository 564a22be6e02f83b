"""Spreading rows over devices and micro-batches, and weights over devices, with the same result."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adv_core.devices import backend, hosts
from adv_core.devices.slices import Slice, is_slice
from adv_core.state import Batch, ModelState, Params, layer_axes

AXIS = "data"

# (params, model_state, batch, key) -> (a pytree of sums over the batch's rows, model_state)
RowFunction = Callable[[Params, ModelState, Batch, Any], tuple[Any, ModelState]]

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(AXIS)
_STATE_SPECS = ModelState(rows=_SPLIT, shared=_WHOLE)


def _batch_of(split: Any, whole: Any) -> Batch:
    return Batch(split, whole, whole, whole, row_ids=split, is_real=split, step=whole)


def sum_over_devices(sums: Any) -> Any:
    """`psum` inside a loss. On one device it is left out, since there it would still copy."""
    return sums if lax.axis_size(AXIS) == 1 else lax.psum(sums, AXIS)


def rows_of_all_devices(rows: Any) -> Any:
    """Inside a loss, the whole batch's rows, in the order of `Batch.row_ids`."""
    return rows if lax.axis_size(AXIS) == 1 else lax.all_gather(rows, AXIS, tiled=True)


def any_on_any_device(flags: Array) -> Array:
    """Inside `Layout.map_rows`, `jnp.any` over the whole batch."""
    return sum_over_devices(jnp.sum(flags)) > 0


def is_sharded(tree: Any) -> bool:
    """Whether any of these arrays is divided among devices."""
    return any(isinstance(x, Array) and not x.is_fully_replicated for x in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where rows and weights go. Rows go evenly, at most `micro_batch_size` at once to a device.

    Every device holds the whole train state or, with `shard_state`, a slice of each matrix.
    """

    mesh: Mesh = dataclasses.field(
        default_factory=lambda: Mesh(np.array(backend.devices()), (AXIS,))
    )
    micro_batch_size: int | None = None
    shard_state: bool = False

    @classmethod
    def of(cls, weights: Any) -> Self:
        """The layout that these weights lie in."""
        return cls(shard_state=is_sharded(weights))

    @property
    def replicated(self) -> NamedSharding:
        """The sharding of an array that every device holds whole."""
        return NamedSharding(self.mesh, _WHOLE)

    @property
    def batch_shardings(self) -> Batch:
        """Where each part of a padded batch lies."""
        return _batch_of(NamedSharding(self.mesh, _SPLIT), self.replicated)

    def specs(self, state: Any) -> Any:
        """How each array of some weights or of a train state is divided."""

        def spec(path: tuple[Any, ...], x: Array) -> PartitionSpec:
            axis = self._divided_axis(path, x)
            return _WHOLE if axis is None else PartitionSpec(*[None] * (len(x.shape) + axis), AXIS)

        return jax.tree.map_with_path(spec, state)

    def shardings(self, state: Any) -> Any:
        """Where each array of some weights or of a train state lies."""
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(state))

    def sizes(self, state: Any) -> tuple[int, int]:
        """The bytes of a train state, and those of them that lie on each device."""
        total = own = 0
        for path, x in jax.tree.leaves_with_path(state):
            size = x.size * x.dtype.itemsize
            total += size
            own += size if self._divided_axis(path, x) is None else size // self.mesh.size
        return total, own

    def place(self, state: Any) -> Any:
        """Sends each device its part of some weights or of a train state."""
        return hosts.put(state, self.shardings(state))

    def shard(self, batch: Batch) -> Batch:
        """Pads a global batch, and sends each device its rows."""
        return hosts.put(self.pad(batch), self.batch_shardings)

    def shard_stacked(self, batches: Sequence[Batch]) -> Batch:
        """`shard` for batches of one shape, stacked on a new first axis."""
        stacked = jax.tree.map(lambda *xs: np.stack(xs), *map(self.pad, batches))
        split = NamedSharding(self.mesh, PartitionSpec(None, AXIS))
        return hosts.put(stacked, _batch_of(split, self.replicated))

    def map_rows(self, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Lifts `(weights, rows) -> rows`, so that each device computes its own shard of a batch.

        The function gets sharded weights as slices, so its loops must end alike on all devices.
        """

        def lifted(weights: Any, rows: Any) -> Any:
            sharded = self._on_each_device(function, (self.specs(weights), _SPLIT), _SPLIT)
            return sharded(self._as_slices(weights), rows)

        return lifted

    def apply(self, function: Callable[..., Any], weights: Any, *whole: Any) -> Any:
        """`function(weights, *whole)`, all on each device. Sharded weights reach it as slices.

        Left to the compiler, a function of many tokens would gather every layer at its start.
        Pass its other arrays as `whole`: JAX cannot write into one that a function closes over.
        """
        if not self.shard_state:
            return function(weights, *whole)
        given = self.specs(weights), *[_WHOLE] * len(whole)
        return self._on_each_device(function, given, _WHOLE)(self._as_slices(weights), *whole)

    def sum_over_rows(self, function: RowFunction, sum_specs: Any = _WHOLE) -> RowFunction:
        """Lifts a function of some rows to a sharded batch. Sums cross devices once, at the end.

        The whole function runs under `shard_map`. Left to the compiler, a fused loss's chunk loop
        would gather the batch and compute every chunk on every device. Per-row state goes in and
        comes out unpadded, so it does not depend on the layout.

        The function gets sharded weights as slices. Their gradients are slices too, which are
        already summed, and which `sum_specs` must place.
        """

        def total(x: Any) -> Array:
            return x.value if is_slice(x) else sum_over_devices(x)

        def on_device(params: Params, state: ModelState, batch: Batch, key: Any) -> Any:
            sums, state = self._accumulate(function, params, state, batch, key)
            return jax.tree.map(total, sums, is_leaf=is_slice), state

        def lifted(params: Params, state: ModelState, batch: Batch, key: Any) -> Any:
            given = self.specs(params), _STATE_SPECS, _batch_of(_SPLIT, _WHOLE), _WHOLE
            sharded = self._on_each_device(on_device, given, (sum_specs, _STATE_SPECS))
            padded = jax.tree.map(lambda x: jnp.pad(x, _padding(x, len(batch.row_ids))), state.rows)
            sums, new = sharded(self._as_slices(params), state._replace(rows=padded), batch, key)
            rows = jax.tree.map(lambda x, old: x[: len(old)], new.rows, state.rows)
            return sums, new._replace(rows=rows)

        return lifted

    def pad(self, batch: Batch) -> Batch:
        """A global batch, with rows of no weight added until it divides evenly."""
        rows = len(jax.tree.leaves(batch.rows)[0])
        on_device = math.ceil(rows / self.mesh.size)
        pieces = self.micro_batches(on_device)
        row_ids = np.arange(self.mesh.size * pieces * math.ceil(on_device / pieces), dtype=np.int32)
        return batch._replace(
            rows=jax.tree.map(lambda x: np.pad(x, _padding(x, len(row_ids))), batch.rows),
            rate_scale=np.float32(batch.rate_scale),
            row_ids=row_ids,
            is_real=row_ids < rows,
        )

    def micro_batches(self, rows: int) -> int:
        """The number of pieces in which a device takes so many rows."""
        return math.ceil(rows / (self.micro_batch_size or rows))

    def _divided_axis(self, path: tuple[Any, ...], x: Array) -> int | None:
        """A matrix's first axis that the devices divide, from the end, and never the layers'."""
        axes = layer_axes(path, x)
        if not self.shard_state or self.mesh.size == 1 or axes < 2:
            return None
        return next((axis for axis in range(-axes, 0) if x.shape[axis] % self.mesh.size == 0), None)

    def _as_slices(self, params: Params) -> Params:
        def marked(path: tuple[Any, ...], x: Array) -> Array | Slice:
            axis = self._divided_axis(path, x)
            return x if axis is None else Slice(x, axis, AXIS)

        return jax.tree.map_with_path(marked, params)

    def _on_each_device(self, function: Callable, given: Any, returned: Any) -> Callable:
        # Unchecked, a whole weight's gradient stays on its device until `sum_over_devices`.
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=given, out_specs=returned, check_vma=False
        )

    def _accumulate(
        self, function: RowFunction, params: Params, state: ModelState, batch: Batch, key: Any
    ) -> tuple[Any, ModelState]:
        pieces = self.micro_batches(len(batch.row_ids))
        if pieces == 1:
            return function(params, state, batch, key)
        if jax.tree.leaves(state.shared):
            raise ValueError("A model with batch statistics cannot be split into micro-batches.")

        def add(sums: Any, piece: tuple[Any, Any, Array, Array]) -> tuple[Any, Any]:
            state_rows, rows, row_ids, is_real = piece
            micro_batch = batch._replace(rows=rows, row_ids=row_ids, is_real=is_real)
            more, new = function(params, state._replace(rows=state_rows), micro_batch, key)
            return jax.tree.map(jnp.add, sums, more), new.rows

        shapes, _ = jax.eval_shape(function, params, state, batch, key)
        split = jax.tree.map(
            lambda x: x.reshape(pieces, -1, *x.shape[1:]),
            (state.rows, batch.rows, batch.row_ids, batch.is_real),
        )
        sums, rows = lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), split)
        return sums, state._replace(rows=jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rows))


def _padding(x: Array | np.ndarray, rows: int) -> list[tuple[int, int]]:
    return [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1)
