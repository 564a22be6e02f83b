"""A small translator for your own files (`data.path`), or else for German number words."""

from ml_collections import ConfigDict

from adv_lm import nmt


def get_config(variant: str = "") -> ConfigDict:
    config = nmt.default_config()
    config.data.update(subwords=1000, max_length=64)
    config.model.update(layers=2, width=64, feed_forward=128, heads=4, pre_norm=True)
    config.update(batch_size=1024, steps=1500, validate_every=150, averaged_checks=1, dropout=0.1)
    config.adversary.alpha = 0.0  # see docs/adversary.md
    config.optimizer.update(learning_rate=5e-3, warmup_steps=100, schedule="linear")
    return nmt.with_variant(config, variant)
