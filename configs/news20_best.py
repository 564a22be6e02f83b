"""Our best 50 dimensions on 20 Newsgroups, trained without labels."""

from ml_collections import ConfigDict

from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    config = documents.default_config()
    config.data.update(name="news20", keep_headers=False, word_rule="english")
    if documents.names_an_autoencoder(variant):
        documents.use_weighted_model(config)
        config.data.idf_power = 2.0
        config.optimizer.weight_decay = 6.0
    else:
        documents.use_contrastive_model(config)
        config.data.update(ngram_size=0, idf_power=1.5)
    return documents.with_variant(config, variant)
