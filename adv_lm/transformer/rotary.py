"""Rotary positions (Su et al. 2021), and the scalings that stretch them over a longer context.

Shape key: B rows, T time, N heads, H width of a head, F = H / 2 frequencies.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from adv_core.errors import UserError

ORIGINAL_POSITIONS = "original_max_position_embeddings"
_SCALINGS = {  # the settings that each needs, and those that it may have
    "default": ((), ()),
    "linear": (("factor",), ()),
    # It begins past the model's own positions, where no window reaches, so it changes nothing.
    "dynamic": (("factor",), ()),
    "llama3": (("factor", ORIGINAL_POSITIONS, "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor", ORIGINAL_POSITIONS), ("beta_slow", "beta_fast", "attention_factor")),
}


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotary settings, under the names that they have in `transformers`' `rope_parameters`.

    A scaling divides frequencies by `factor`. "llama3" and "yarn" (Peng et al. 2023) do so to the
    waves that turn under `low_freq_factor` or `beta_slow` times within the original positions,
    keep those that turn over `high_freq_factor` or `beta_fast` times, and blend those between.
    """

    rope_theta: float = 10_000.0
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    attention_factor: float | None = None

    @classmethod
    def checked(cls, settings: Mapping[str, Any], name: str) -> Self:
        """Returns these settings, or refuses one by name. Messages call their owner `name`."""
        numbers = dict(settings)
        kind = numbers.pop("rope_type", "default")
        if kind not in _SCALINGS:
            raise UserError(
                f"{name} has rope_type={kind!r}. Only {', '.join(_SCALINGS)} are supported."
            )
        needed, optional = _SCALINGS[kind]
        for key in needed:
            if key not in numbers:
                raise UserError(f"{name} has rope_type={kind!r}, but no {key}.")
        for key, value in numbers.items():
            is_positive = type(value) in (int, float) and value > 0
            if key not in ("rope_theta", *needed, *optional) or not is_positive:
                raise UserError(
                    f"{name} has {key}={value!r}, which is not supported with rope_type={kind!r}."
                )
        return cls(**settings)

    def frequencies(self, size: int) -> np.ndarray:
        """Returns [F] the radians by which each pair of a head's values turns at each position.

        >>> Rotary(rope_theta=100, rope_type="linear", factor=2).frequencies(4).tolist()
        [0.5, 0.05]
        """
        pairs_F = np.arange(size // 2)
        plain_F = self.rope_theta ** (-2 * pairs_F / size)
        turns_F = self.original_max_position_embeddings * plain_F / (2 * math.pi)
        if self.rope_type == "linear":
            scaled_F = np.ones_like(plain_F)
        elif self.rope_type == "llama3":
            scaled_F = np.interp(turns_F, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        elif self.rope_type == "yarn":  # whose blend is linear in the pair's index
            pairs_per_log = size / (2 * math.log(self.rope_theta))
            first = math.floor(pairs_per_log * math.log(turns_F[0] / self.beta_fast))
            last = math.ceil(pairs_per_log * math.log(turns_F[0] / self.beta_slow))
            scaled_F = np.interp(pairs_F, [max(first, 0), min(last, size - 1) + 1e-9], [0, 1])
        else:
            return plain_F
        return plain_F * (1 - scaled_F + scaled_F / self.factor)

    def waves(self, positions_BT: Array, size: int) -> tuple[Array, Array]:
        """Returns the [B, T, 1, F] cosines and sines that `rotate` takes."""
        gain = 1.0
        if self.rope_type == "yarn":
            gain = self.attention_factor or 1 + 0.1 * math.log(max(1, self.factor))
        angles = positions_BT[..., None, None] * self.frequencies(size).astype(np.float32)
        return gain * jnp.cos(angles), gain * jnp.sin(angles)


def rotate(x_BTNH: Array, waves: tuple[Array, Array]) -> Array:
    """Returns x with each pair of values i and i + H/2 turned by its angle, in float32."""
    cos, sin = waves
    first, second = jnp.split(x_BTNH, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
