"""A small Transformer on IWSLT14 German to English, with the adversarial softmax."""

from ml_collections import ConfigDict

from adv_lm import nmt


def get_config(variant: str = "") -> ConfigDict:
    config = nmt.default_config()
    nmt.use_iwslt14(config)
    config.model.update(layers=4, width=256, feed_forward=1024, heads=4)
    return nmt.with_variant(config, variant)
