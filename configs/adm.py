"""Vectors for your own documents (`data.path`), or else for the standard library's docstrings."""

from ml_collections import ConfigDict

from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    config = documents.default_config()
    if documents.names_an_autoencoder(variant):
        documents.use_weighted_model(config)
    else:
        documents.use_contrastive_model(config)
    return documents.with_variant(config, variant)
