"""Fine-tunes a Llama, Mistral or Qwen (`model.pretrained`) with LoRA, on chats or on text."""

from ml_collections import ConfigDict

from adv_lm import language


def get_config(variant: str = "") -> ConfigDict:
    config = language.default_config()
    config.data.update(tokenizer="subwords", partial_shuffle=True)
    config.model.update(body="llama", pretrained="HuggingFaceTB/SmolLM2-135M-Instruct")
    config.model.update(embedding_size=576, layers=30, heads=9)  # another model brings its own
    config.model.context = 2048  # the longest chat that is read at once
    config.lora.rank = 16
    config.batch_size = 4
    config.window.update(length=256, variable=False)
    config.update(epochs=1, min_steps=30)
    config.dropout.update(word=0.0, input=0.0, hidden=0.0, output=0.0)
    config.penalty.update(activation=0.0, temporal=0.0)
    config.adversary.update(alpha=0.0, input_noise=0.0)  # see docs/adversary.md
    config.optimizer.update(name="adamw", learning_rate=1e-3, weight_decay=0.01, clip_norm=1.0)
    config.optimizer.update(schedule="linear", warmup_steps=5)
    config.averaging.start = "never"
    config.evaluation.valid_columns = 1
    config.dynamic.update(enabled=False, rate=2e-5)
    config.update(log_every=10, checkpoint_every=50)
    return language.with_variant(config, variant)
