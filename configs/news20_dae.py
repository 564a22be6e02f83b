"""Glover's DAE baseline on 20 Newsgroups: the discriminator with no generator."""

from ml_collections import ConfigDict

from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    config = documents.default_config()
    documents.use_glovers_data(config)
    config.adversary.negatives = "none"
    return documents.with_variant(config, variant)
