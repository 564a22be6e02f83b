"""One LSTM layer on the whole Penn Treebank, at a size that two CPU cores finish."""

from ml_collections import ConfigDict

from adv_lm import lstm


def get_config(variant: str = "") -> ConfigDict:
    config = lstm.default_config()
    config.data.update(name="ptb", partial_shuffle=True)
    config.model.update(embedding_size=256, layer_sizes=(256,))
    config.batch_size = 40
    config.window.update(length=35, variable=False)
    config.epochs = 18
    config.sampled_softmax.share = 0.95
    config.dropout.update(word=0.08, input=0.25, recurrent=0.2, output=0.15)
    config.penalty.update(activation=1.0, temporal=1.0)
    config.adversary.update(alpha=0.005, input_noise=0.0)
    config.optimizer.update(name="muon", learning_rate=0.008, weight_decay=0.05, clip_norm=0.5)
    config.optimizer.update(schedule="linear", warmup_steps=50)
    config.averaging.start = "never"
    config.dynamic.update(tune=False, tune_tokens=5000)
    config.dynamic.update(rate=5e-5, decay=3e-3, floor=2e-5, bias_factor=16.0)
    config.cache.update(enabled=True, tune_tokens=80_000)  # all of the validation text
    return lstm.with_variant(config, variant)
