"""Low-rank adapters (Hu et al. 2021): a frozen kernel W acts as W + scale·A·B, and A and B train.

They lie under `params[ADAPTERS]`, as `a` and `b` at the path of the dense layer that they adapt.
`adv_lm.transformer.layers.Dense` applies them, so a body has no code for them.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_core.state import Params

ADAPTERS = "lora"  # a top-level key of the parameters, and a collection of Flax's variables


@dataclasses.dataclass(frozen=True)
class Lora:
    """The adapters' settings.

    Attributes:
      rank: A's columns, and B's rows.
      scale: the paper's α / rank.
      targets: the names of the dense layers to adapt; none means all.
    """

    rank: int
    scale: float
    targets: frozenset[str] = frozenset()

    @classmethod
    def of(cls, config: ConfigDict) -> Self | None:
        """Returns a config's settings, or None if it trains everything."""
        if not config.lora.rank:
            return None
        targets = frozenset(config.lora.targets.replace(",", " ").split())
        return cls(config.lora.rank, config.lora.scale, targets)

    def added_to(self, params: Params, key: Array) -> Params:
        """Returns the weights with new adapters, which change nothing since B is zero."""
        kernels = {path[:-1]: x for path, x in flatten_dict(params).items() if path[-1] == "kernel"}
        names = {path[-1] for path in kernels}
        if self.targets - names:
            raise UserError(
                f"lora.targets has {min(self.targets - names)}, and this body's dense layers are "
                f"{', '.join(sorted(names))}."
            )
        adapters = {}
        for index, path in enumerate(sorted(kernels)):
            if path[-1] in (self.targets or names):
                *stack, inputs, outputs = kernels[path].shape
                own_key, shape = jax.random.fold_in(key, index), (*stack, inputs, self.rank)
                adapters[*path, "a"] = inputs**-0.5 * jax.random.uniform(own_key, shape, minval=-1)
                adapters[*path, "b"] = jnp.zeros((*stack, self.rank, outputs))
        return params | {ADAPTERS: unflatten_dict(adapters)}

    def variables(self, params: Params) -> Params:
        """Returns the collection that `Dense` reads: each adapter, with the scale beside it."""
        adapters = flatten_dict(params[ADAPTERS])
        for *layer, _ in list(adapters):
            (b,) = jax.tree.leaves(adapters[*layer, "b"])  # which may be a slice
            adapters[*layer, "scale"] = jnp.full(b.shape[:-2], self.scale, b.dtype)
        return unflatten_dict(adapters)

    def merged(self, params: Params) -> Params:
        """Returns weights without adapters that compute the same. An adapted kernel is float32."""
        adapters = flatten_dict(jax.device_get(params[ADAPTERS]))
        weights = flatten_dict({key: x for key, x in params.items() if key != ADAPTERS})
        for layer in {path[:-1] for path in adapters}:
            change = self.scale * adapters[*layer, "a"] @ adapters[*layer, "b"]
            weights[*layer, "kernel"] = np.asarray(weights[*layer, "kernel"], np.float32) + change
        return unflatten_dict(weights)
