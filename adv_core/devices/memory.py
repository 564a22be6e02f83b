"""Dividing a device's memory among the train state, the activations and the logits.

The sizes are estimates. They change only how a step is divided, and never its mathematics.
"""

import contextlib
import os
from collections.abc import Iterator

import jax

from adv_core.devices import backend, hosts
from adv_core.errors import UserError

# The weight, its half-precision copy, Adam's moments, the average, a gradient and a sum of those.
_BYTES_PER_PARAMETER = 26
_BYTES_PER_FROZEN_PARAMETER = 4  # at most; or in half precision, with room for its adapters
_BYTES_PER_LOGIT = 6  # in float32, and its gradient in half precision
_WHOLE_STATE_SHARE, _ACTIVATIONS_SHARE, _LOGITS_SHARE = 0.5, 0.75, 1 / 32
# A chunk that keeps the matmuls busy. A trained head wants more, as each adds to its gradient.
_FROZEN_HEAD_TOKENS = 1024

# A CPU gains no speed from more. With a fixed size, all CPUs compute the same bits.
_CPU_ACTIVATION_BYTES = 3 << 29


def state_bytes(parameters: int, are_frozen: bool = False) -> int:
    """Roughly what training a model of this size needs, beside its activations."""
    return parameters * (_BYTES_PER_FROZEN_PARAMETER if are_frozen else _BYTES_PER_PARAMETER)


def should_shard(shard_state: bool | None, state: int) -> bool:
    """Whether a state of so many bytes is divided. With None, that depends on the memory."""
    if len(backend.devices()) == 1:
        return False
    if shard_state is not None:
        return shard_state
    limit = device_bytes()
    return limit is not None and state > _WHOLE_STATE_SHARE * limit


def rows_that_fit(
    row_bytes: int, parameters: int, are_frozen: bool = False, shard_state: bool | None = False
) -> int:
    """How many rows' activations a device holds beside its part of the state; at least one."""
    limit, free = device_bytes(), float(_CPU_ACTIVATION_BYTES)
    if limit is not None:
        state = state_bytes(parameters, are_frozen)
        if should_shard(shard_state, state):
            state //= len(backend.devices())
        free = _ACTIVATIONS_SHARE * (limit - state)
    return max(1, int(free / max(1, row_bytes)))


def chunk_size(logits_per_token: int, is_frozen: bool = False) -> int | None:
    """How many tokens' logits a fused loss is to hold at once; None leaves that to the loss."""
    limit = device_bytes()
    if limit is None:
        return None
    tokens = max(1, int(_LOGITS_SHARE * limit / (_BYTES_PER_LOGIT * logits_per_token)))
    return min(tokens, _FROZEN_HEAD_TOKENS) if is_frozen else tokens


def host_bytes() -> int:
    """This host's main memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextlib.contextmanager
def explained(cure: str) -> Iterator[None]:
    """Turns a device's running out of memory into a short message that ends with `cure`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # which one depends on the backend
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UserError(
            f"The {backend.devices()[0].device_kind} ran out of memory. {cure}"
        ) from None


def device_bytes() -> float | None:
    """The memory of one device; None for a CPU."""
    return hosts.on_leader(backend.memory_limit)  # all hosts must compile the same program
