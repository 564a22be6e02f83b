"""Converting weights between `transformers`' layout and ours, by a family's table of names."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from adv_core.errors import UserError
from adv_core.state import Params

HEAD = "lm_head.weight"

Settings = Mapping[str, Any]  # a `config.json`, or our config by dotted key


@dataclasses.dataclass(frozen=True)
class Family:
    """How `transformers` stores the models that one of our bodies runs.

    Attributes:
      body: the value of `model.body`.
      defaults: for each `model_type`, the values of the settings that a `config.json` may lack.
      our_settings: the config's keys, from a whole `config.json` and its name in messages.
      their_settings: the `config.json`, from the config's keys and `Extras.model`.
      prefix: of every tensor's name but the head's. A file may leave it out.
      names: their name for each tensor, the input embedding first, and ours. {} is a layer's
        number, and where only theirs has it, ours is a stack of all layers. Several of ours lie
        side by side in one of theirs, and "" is a part that we drop.
      transposes: whether their kernels are [outputs, inputs].
    """

    body: str
    defaults: Mapping[str, Settings]
    our_settings: Callable[[Settings, str], dict[str, Any]]
    their_settings: Callable[[Settings, Settings], dict[str, Any]]
    prefix: str
    names: Mapping[str, tuple[str, ...]]
    transposes: bool

    def our_params(self, theirs: Mapping[str, np.ndarray], layers: int) -> Params:
        """Returns our parameters, each in its own type, from tensors named without the prefix.

        A name that no layer has is passed over. One that a later layer lacks raises `KeyError`.
        """
        ours: dict[str, np.ndarray] = {}
        for pattern, layer, names, index in self._rows(layers):
            if pattern.format(0) not in theirs:
                continue
            tensor = self._turned(theirs[pattern.format(layer)], names)
            for name, part in zip(names, np.array_split(tensor, len(names), -1), strict=True):
                if index is ...:
                    ours[name] = np.ascontiguousarray(part)
                    continue
                if layer == 0:
                    ours[name] = np.empty((layers, *part.shape), part.dtype)
                ours[name][layer] = part
        ours.pop("", None)
        return traverse_util.unflatten_dict(ours, sep=".")

    def their_tensors(self, params: Params, layers: int) -> dict[str, np.ndarray]:
        """Returns the tensors of their causal language model, in float32."""
        ours, theirs = _flat_arrays(params), {}
        for pattern, layer, names, index in self._rows(layers):
            if names[0] not in ours:
                continue
            first = ours[names[0]][index]
            parts = [ours[name][index] if name else np.zeros_like(first) for name in names]
            tensor = self._turned(np.concatenate(parts, axis=-1), names)
            prefix = "" if pattern == HEAD else self.prefix
            theirs[prefix + pattern.format(layer)] = np.ascontiguousarray(tensor, np.float32)
        return theirs

    def their_adapters(
        self, adapters: Params, layers: int
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields each adapted module's name there, its A [rank, inputs] and its B [outputs, rank].

        Kernels that lie side by side get one adapter, whose rank is the sum of theirs.
        """
        from scipy.linalg import block_diag  # slow to import, and only an export needs it

        ours = _flat_arrays(adapters)
        for pattern, layer, names, index in self._rows(layers):
            paths = [name.removesuffix(".kernel") for name in names]
            adapted = [path for path in paths if f"{path}.a" in ours]
            if not adapted:
                continue
            a = np.hstack([ours[f"{path}.a"][index] for path in adapted])
            no_rows = ours[f"{adapted[0]}.b"][index][:0]
            blocks = [ours[f"{path}.b"][index] if path in adapted else no_rows for path in paths]
            module = self.prefix + pattern.format(layer).removesuffix(".weight")
            yield module, a.T, block_diag(*blocks).T

    def _rows(self, layers: int) -> Iterator[tuple[str, int, list[str], Any]]:
        """Yields each tensor's pattern and layer, our names for it, and its index in ours."""
        for pattern, names in self.names.items():
            is_stacked = "{}" in pattern and "{}" not in names[0]
            for layer in range(layers if "{}" in pattern else 1):
                own = [name.format(layer) for name in names]
                yield pattern, layer, own, layer if is_stacked else ...

    def _turned(self, tensor: np.ndarray, names: list[str]) -> np.ndarray:
        return tensor.T if self.transposes and names[0].endswith(".kernel") else tensor


def check_design(theirs: Settings, design: Mapping[str, tuple[Any, ...]], name: str) -> None:
    """Refuses a `config.json` with another value than those that `design` lists for a setting."""
    for key, supported in design.items():
        if theirs.get(key, supported[0]) not in supported:
            raise UserError(
                f"{name} has {key}={theirs[key]!r:.100}, and only {supported[0]!r} is supported."
            )


def read_sizes(theirs: Settings, names: Mapping[str, str], name: str) -> dict[str, Any]:
    """Returns these settings under our names for them. Each must be a whole number above 0."""
    for key in names.values():
        if not (type(theirs.get(key)) is int and theirs[key] > 0):
            raise UserError(f"The config.json of {name} has {key}={theirs.get(key)!r}.")
    return {ours: theirs[key] for ours, key in names.items()}


def _flat_arrays(params: Params) -> dict[str, np.ndarray]:
    return {name: np.asarray(x) for name, x in traverse_util.flatten_dict(params, sep=".").items()}
