"""Transformer big on WMT14 English to German, with the adversarial softmax."""

from ml_collections import ConfigDict

from adv_lm import nmt


def get_config(variant: str = "") -> ConfigDict:
    config = nmt.default_config()
    nmt.use_wmt14(config)
    config.model.update(width=1024, feed_forward=4096, heads=16)
    config.update(steps=300_000, averaged_checks=6)
    return nmt.with_variant(config, variant)
