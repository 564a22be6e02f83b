"""Glover's adversarial document model on 20 Newsgroups, as his code trains it."""

from ml_collections import ConfigDict

from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    config = documents.default_config()
    documents.use_glovers_data(config)
    return documents.with_variant(config, variant)
