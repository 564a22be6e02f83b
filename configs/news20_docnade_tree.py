"""DocNADE on 20 Newsgroups, by Larochelle and Lauly's recipe with a tree of sigmoids."""

from ml_collections import ConfigDict

from adv_docgan import config as documents


def get_config(variant: str = "") -> ConfigDict:
    config = documents.default_config()
    documents.use_glovers_data(config)
    config.model.kind = "docnade_tree"
    config.adversary.negatives = "none"
    # Theirs is 0.01 a document, which takes four times the steps along the same curve.
    config.optimizer.update(name="sgd", learning_rate=0.04 * config.batch_size)
    config.steps = 15_000
    return documents.with_variant(config, variant)
