"""DocNADE on 20 Newsgroups, by Glover's batched recipe with a full softmax."""

from ml_collections import ConfigDict

from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    config = documents.default_config()
    documents.use_glovers_data(config)
    config.model.kind = "docnade"
    config.adversary.negatives = "none"
    config.optimizer.update(learning_rate=4e-4, beta1=0.9)
    config.steps = 50_000
    config.patience = 10
    return documents.with_variant(config, variant)
