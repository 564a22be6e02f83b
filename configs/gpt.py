"""A small Transformer of GPT-2's design, trained from scratch on your own text (`data.path`)."""

from ml_collections import ConfigDict

from adv_lm import language


def get_config(variant: str = "") -> ConfigDict:
    config = language.default_config()
    config.data.update(tokenizer="subwords", min_count=2, partial_shuffle=True)
    config.model.update(body="transformer", embedding_size=128, layers=4, heads=4)
    config.batch_size = 16
    config.window.update(length=128, variable=False)
    config.epochs = None  # the length suits the text
    config.dropout.update(word=0.0, input=0.1, hidden=0.1, output=0.0)
    config.penalty.update(activation=0.0, temporal=0.0)
    config.adversary.update(alpha=0.0, margin=0.05, input_noise=0.0)
    config.optimizer.update(name="adamw", learning_rate=0.003, weight_decay=0.3, clip_norm=1.0)
    config.optimizer.update(schedule="linear", warmup_steps=100)
    config.averaging.start = "never"
    config.dynamic.enabled = False
    return language.with_variant(config, variant)
