"""What is timed, and what the two sides hand each other. It imports neither JAX nor PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

_CHANGES: dict[str, dict[str, Any]] = {
    "ptb_small": {
        "optimizer.name": "adamw",
        "sampled_softmax.share": 0.0,
        "adversary.input_noise": 0.15,
        "penalty.activation": 0.0,
    },
    "multi30k_tiny": {
        "optimizer.name": "adamw",
        "r_drop": 0.0,
        "data.subwords": 10_000,
        "adversary.alpha": 0.005,
    },
}


class Case(NamedTuple):
    """One row of the table."""

    kind: str  # "step", "dynamic", "sampling" or "loss"
    config: str
    steps: int  # in one timed round

    @property
    def changes(self) -> dict[str, Any]:
        """What differs from the config, so that both sides do the same work, with an adversary."""
        return _CHANGES.get(self.config, {})


CASES = {
    "ptb_awd": Case("step", "ptb_awd", 4),
    "ptb_mos": Case("step", "ptb_mos", 2),
    "wt2_mos": Case("step", "wt2_mos", 1),
    "ptb_small": Case("step", "ptb_small", 11),
    "gpt": Case("step", "gpt", 10),
    "multi30k_tiny": Case("step", "multi30k_tiny", 9),
    "news20_adm": Case("step", "news20_adm", 500),
    "dynamic": Case("dynamic", "ptb_awd", 20),
    "sampling": Case("sampling", "gpt", 16),
    "loss": Case("loss", "wt2_awd", 1),
}


class Workload(NamedTuple):
    """A case's weights and data, in NumPy."""

    case: Case
    config: ConfigDict
    params: dict[str, Any]
    batches: list[dict[str, Any]]  # as PyTorch takes them; our steps draw their own
    flops: float  # of the matmuls that one token or document needs


class Outcome(NamedTuple):
    """What one round did."""

    losses: list[float]  # what the two sides must agree on
    examples: float  # real tokens, or documents


Round = Callable[[], Outcome]
