"""Two LSTM layers on the Penn Treebank, with 10M parameters, for two hours of one CPU core."""

from ml_collections import ConfigDict

from adv_lm import lstm


def get_config(variant: str = "") -> ConfigDict:
    config = lstm.default_config()
    config.data.update(name="ptb", partial_shuffle=True)
    config.model.update(embedding_size=512, layer_sizes=(640, 512))
    config.batch_size = 96
    config.window.update(length=35, variable=False)
    config.epochs = 36
    config.sampled_softmax.share = 0.97
    config.dropout.update(word=0.1, input=0.45, recurrent=0.35, hidden=0.2, output=0.4)
    config.penalty.update(activation=1.0, temporal=1.0)
    config.adversary.update(alpha=0.0, input_noise=0.0)  # see docs/adversary.md
    config.optimizer.update(name="muon", learning_rate=0.005, weight_decay=0.15, clip_norm=0.5)
    config.optimizer.update(embedding_factor=3.0, embedding_l2=2e-6)
    config.optimizer.update(schedule="linear", warmup_steps=50)
    config.averaging.start = "never"
    config.dynamic.update(tune=False, tune_tokens=5000)
    config.dynamic.update(rate=2e-5, decay=3e-3, floor=5e-6, bias_factor=50.0)
    config.cache.update(enabled=True, tune_tokens=80_000)  # all of the validation text
    return lstm.with_variant(config, variant)
