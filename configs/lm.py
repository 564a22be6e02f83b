"""A small language model for your own text (`data.path`), or else for Python's reference manual."""

from ml_collections import ConfigDict

from adv_lm import lstm


def get_config(variant: str = "") -> ConfigDict:
    config = lstm.default_config()
    config.data.update(tokenizer="subwords", min_count=2, max_vocabulary=20_000)
    config.data.partial_shuffle = True
    config.model.update(embedding_size=128, layer_sizes=(128,))
    config.batch_size = 16
    config.window.update(length=35, variable=False)
    config.epochs = None  # the length suits the text
    config.dropout.update(word=0.05, input=0.2, recurrent=0.2, output=0.0)
    config.penalty.update(activation=1.0, temporal=0.0)
    config.adversary.input_noise = 0.0
    config.optimizer.update(name="adamw", learning_rate=0.015, weight_decay=0.05, clip_norm=0.5)
    config.optimizer.update(schedule="linear", warmup_steps=50)
    config.averaging.start = "never"
    config.dynamic.enabled = False
    return lstm.with_variant(config, variant)
