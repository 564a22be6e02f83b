"""Multi30k English to German, lower-cased and tokenised, with Wu et al.'s (2021) tiny model."""

from ml_collections import ConfigDict

from adv_lm import nmt

_PUBLISHED_RECIPE = {
    "batch_size": 8192,
    "steps": 8000,
    "patience": 10,
    "dropout": 0.3,
    "r_drop": 0.0,
    "data.subwords": 10_000,
    "model.pre_norm": False,
    "adversary.alpha": 0.005,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 5e-3,
    "optimizer.warmup_steps": 2000,
    "optimizer.schedule": "inverse_sqrt",
    "optimizer.weight_decay": 0.0,
    "decoding.length_ratio": 2.0,
}


def get_config(variant: str = "") -> ConfigDict:
    config = nmt.default_config()
    config.data.update(name="multi30k", source="en", target="de", lowercase=True)
    config.data.update(subwords=5000, max_length=64)
    config.model.update(layers=4, width=128, feed_forward=256, heads=4, pre_norm=True)
    config.update(batch_size=2048, steps=8000, dropout=0.15, r_drop=3.0)
    config.adversary.alpha = 0.0  # see docs/adversary.md
    config.optimizer.update(name="muon", learning_rate=4e-3, warmup_steps=600, schedule="linear")
    config.optimizer.weight_decay = 0.05
    config.decoding.length_ratio = 1.2  # under 0.1% of the training targets are past this limit
    config.evaluation.tokenizer = "none"
    return nmt.with_variant(config, variant, full=_PUBLISHED_RECIPE)
