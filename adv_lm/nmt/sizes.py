"""What `nmt` chooses to suit a corpus: its model, vocabulary, length limit and schedule."""

import math
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

Settings = dict[str, Any]

# For the built-in sample, whose 18,000 pairs are far easier than so many real ones.
SAMPLE: Settings = {
    "data.subwords": 1000,
    "data.varied": 0.0,
    "data.max_length": 64,
    "model.layers": 2,
    "model.width": 64,
    "model.feed_forward": 128,
    "model.heads": 4,
    "dropout": 0.1,
    "batch_size": 1024,
    "steps": 1500,
    "validate_every": 150,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 5e-3,
    "optimizer.warmup_steps": 100,
    "optimizer.weight_decay": 0.0,
}


class _Size(NamedTuple):
    megabytes: float  # the most text, on both sides, that this size is for
    subwords: int  # with the third that capitals may take
    layers: int
    width: int
    batch_size: int
    dropout: float
    varied: float


_SIZES = (
    _Size(0.3, 1200, 2, 128, 1024, 0.3, 0.5),
    _Size(2, 3000, 3, 128, 2048, 0.2, 0.5),
    _Size(15, 9000, 4, 128, 2048, 0.1, 0.4),
    _Size(150, 16_000, 4, 256, 4096, 0.1, 0.2),
    _Size(math.inf, 48_000, 6, 512, 16_384, 0.1, 0.1),
)
_STEPS_PER_ROOT_MEGABYTE, _MOST_STEPS = 2000, 300_000
_ROW_LENGTHS, _PAIRS_THAT_FIT = (64, 128, 256, 512, 1024), 0.99


def leaves_choices(config: ConfigDict) -> bool:
    """Whether a config leaves keys to be chosen. `validate_every=None` alone means an epoch."""
    return any(config[key] is None for key in SAMPLE if key != "validate_every")


def for_text(config: ConfigDict, megabytes: float) -> Settings:
    """Returns the settings for so much training text, which suit those that the config has.

    The length of training does not depend on the subwords, so the arms of a comparison share it.
    """
    size = next(size for size in _SIZES if megabytes <= size.megabytes)
    width = config.model.width or size.width
    batch_size = config.batch_size or max(size.batch_size, config.data.max_length or 0)
    tokens = size.batch_size * min(_STEPS_PER_ROOT_MEGABYTE * math.sqrt(megabytes), _MOST_STEPS)
    steps = config.steps or 100 * math.ceil(tokens / batch_size / 100)
    return {
        "data.subwords": size.subwords,
        "data.varied": size.varied,
        "model.layers": size.layers,
        "model.width": width,
        "model.feed_forward": 2 * width if width <= 128 else 4 * width,
        "model.heads": math.gcd(width, max(4, width // 64)),
        "dropout": size.dropout,
        "batch_size": batch_size,
        "steps": steps,
        "validate_every": math.ceil(steps / 10),
        "optimizer.name": "muon",
        "optimizer.learning_rate": round(0.64 / max(width, 128), 5),
        "optimizer.warmup_steps": min(steps // 10, 4000),
        "optimizer.weight_decay": 0.05,
    }


def row_length(lengths_NS: np.ndarray, batch_size: int) -> int:
    """Returns the `data.max_length` for pairs with so many subwords on each side.

    Every row is that long, and attention's cost grows with it, so a few pairs may not fit.
    """
    needed = np.quantile(lengths_NS.max(axis=1), _PAIRS_THAT_FIT)
    length = next((one for one in _ROW_LENGTHS if one >= needed), _ROW_LENGTHS[-1])
    return min(length, batch_size)
