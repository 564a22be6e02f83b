"""A config for searches: `multi30k_tiny` cut down to train in four minutes on one core."""

from ml_collections import ConfigDict

import adv_core


def get_config(variant: str = "") -> ConfigDict:
    config = adv_core.load_config(f"multi30k_tiny:{variant}")
    config.data.subwords = 2000
    config.model.layers = 2
    config.update(steps=2400, validate_every=600, averaged_checks=0, dropout=0.05, r_drop=0.0)
    config.optimizer.update(learning_rate=0.006, warmup_steps=200)
    return config
