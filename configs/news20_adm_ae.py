"""Glover's ADM (AE) on 20 Newsgroups: the discriminator's input is not corrupted."""

from ml_collections import ConfigDict

from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    config = documents.default_config()
    documents.use_glovers_data(config)
    config.model.corruption = 0.0
    return documents.with_variant(config, variant)
