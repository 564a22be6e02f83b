"""Transformer base on WMT14 English to German, with the adversarial softmax."""

from ml_collections import ConfigDict

from adv_lm import nmt


def get_config(variant: str = "") -> ConfigDict:
    config = nmt.default_config()
    nmt.use_wmt14(config)
    config.update(dropout=0.1, averaged_checks=4)
    config.optimizer.learning_rate = 7e-4
    return nmt.with_variant(config, variant)
