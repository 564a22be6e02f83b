"""The language models' config keys, their defaults and their variants.

The defaults are what the four published recipes share. docs/language.md describes every key.
"""

from collections.abc import Mapping

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from adv_core.config import (
    NOT_NEGATIVE,
    POSITIVE,
    RATE,
    SHARED_RULES,
    Rule,
    check_values,
    flatten,
    one_of,
    optional,
    parse_variants,
    shared_config,
)
from adv_core.errors import UserError
from adv_lm.adversary_config import (
    ADVERSARY_RULES,
    check_one_radius,
    switch_off_adversary,
    with_default_radius,
)

SHORTEST_WINDOW = 5


def default_config() -> ConfigDict:
    """Every key of the language-model task, locked so that a mistyped one raises."""
    config = shared_config("lstm")  # the task's name in stored runs, whatever the body
    config.update(
        batch_size=20,
        epochs=1000,
        data={
            "tokenizer": "words",
            "subwords": placeholder(int),
            "text_column": "text",
            "layout": "auto",
            "unit": "record",
            "strip_labels": False,
            "hold_out": "blocks",
            "max_vocabulary": placeholder(int),
            "min_count": 1,
            "max_train_tokens": placeholder(int),
            "partial_shuffle": False,
        },
        window={"length": 70, "variable": True},
        model={
            "body": "lstm",
            "options": {},  # the body's own hyperparameters
            "embedding_size": 400,
            "layer_sizes": (1150, 1150, 400),
            "experts": 1,
            "tied": True,
            "layers": 4,
            "heads": 4,
            "feed_forward": placeholder(int),
            "context": placeholder(int),
            "pretrained": "",
        },
        dropout={
            "word": 0.1,
            "input": 0.4,
            "recurrent": 0.5,
            "hidden": 0.2,
            "output": 0.4,
            "latent": 0.29,
        },
        penalty={"activation": 2.0, "temporal": 1.0},
        adversary={
            "alpha": 0.005,
            "epsilon": 0.0,
            "margin": 0.0,
            "gate": True,
            "input_noise": 0.15,
        },
        optimizer={
            "name": "sgd",
            "learning_rate": 30.0,
            "schedule": "constant",
            "warmup_steps": 0,
            "clip_norm": 0.25,
            "weight_decay": 1.2e-6,
        },
        sampled_softmax={"share": 0.0, "words": 1024},
        averaging={"start": "epoch", "epoch": 200, "interval": 5, "patience": 50},
        finetune={
            "rounds": 0,
            "learning_rate": 30.0,
            "last_latent_dropout": placeholder(float),
            "stop": "patience",
        },
        evaluation={"valid_columns": 10, "test_columns": 1},
        dynamic={
            "enabled": True,
            "tune": True,
            "tune_tokens": 20_000,
            "rate": 5e-5,
            "decay": 1.5e-3,
            "floor": 2e-5,
            "bias_factor": 1.0,
        },
        cache={"enabled": False, "tune_tokens": 20_000},
    )
    return config.lock()


def with_variant(
    config: ConfigDict, variant: str, baseline: Mapping[str, object] | None = None
) -> ConfigDict:
    """Applies `:baseline` and `:tiny`.

    Args:
      config: the adversarial recipe.
      variant: the names after the colon, separated by commas.
      baseline: by dotted key, what else the plain recipe does differently.
    """
    names = parse_variants(variant, ("tiny", "baseline"))
    if "baseline" in names:
        switch_off_adversary(config)
        if config.averaging.start == "epoch":
            config.averaging.start = "nonmonotone"
        config.update_from_flattened_dict(baseline or {})
    if "tiny" in names:
        _shrink(config)
    return with_default_radius(config)


def _shrink(config: ConfigDict) -> None:
    *inner, last = config.model.layer_sizes
    tied = last == config.model.embedding_size
    config.model.embedding_size = 16
    last = 16 if tied else 20
    config.model.layer_sizes = (24, last) if inner else (last,)
    if config.model.body == "transformer":
        config.model.update(layers=2, heads=2)
    config.model.experts = min(config.model.experts, 3)
    config.update(epochs=3, max_eval_batches=10, log_every=1, checkpoint_every=50)
    config.batch_size = min(config.batch_size, 15)
    config.data.max_train_tokens = 8000
    config.data.max_vocabulary = None if config.model.pretrained else 1000
    config.window.length = 12
    config.optimizer.warmup_steps = min(config.optimizer.warmup_steps, 5)
    if config.optimizer.name != "sgd" and not config.model.pretrained:
        # So that it learns something in its few steps.
        config.optimizer.learning_rate = 0.02 if config.model.body == "transformer" else 0.06
    config.averaging.update(epoch=1, interval=1)
    config.finetune.rounds = min(config.finetune.rounds, 1)
    if config.sampled_softmax.share:
        config.sampled_softmax.words = 200
    config.dynamic.tune_tokens = 200


_SIZES: Rule = (
    lambda sizes: len(sizes) > 0 and all(isinstance(n, int) and n > 0 for n in sizes),
    "a list of whole numbers above 0",
)
_POSITIVE_KEYS = """epochs data.min_count model.embedding_size model.experts optimizer.learning_rate
    optimizer.clip_norm averaging.interval averaging.patience finetune.learning_rate
    evaluation.valid_columns evaluation.test_columns dynamic.tune_tokens dynamic.floor
    cache.tune_tokens model.layers model.heads"""
_NOT_NEGATIVE_KEYS = """penalty.activation penalty.temporal optimizer.warmup_steps
    optimizer.weight_decay averaging.epoch finetune.rounds dynamic.rate dynamic.decay
    dynamic.bias_factor"""
_RULES: dict[str, Rule] = {
    **SHARED_RULES,
    **ADVERSARY_RULES,
    **dict.fromkeys(_POSITIVE_KEYS.split(), POSITIVE),
    **dict.fromkeys(_NOT_NEGATIVE_KEYS.split(), NOT_NEGATIVE),
    **dict.fromkeys(flatten(default_config().dropout, "dropout."), RATE),
    "data.max_vocabulary": optional((lambda n: n >= 3, "at least 3")),
    "data.tokenizer": one_of("words", "subwords", "bytes"),
    "data.subwords": optional((lambda n: 256 <= n <= 1_000_000, "from 256 to 1,000,000")),
    "model.feed_forward": optional(POSITIVE),
    "model.context": optional((lambda n: n >= SHORTEST_WINDOW, f"at least {SHORTEST_WINDOW}")),
    "data.layout": one_of("auto", "splits", "flat"),
    "data.unit": one_of("record", "line"),
    "data.hold_out": one_of("blocks", "tail"),
    "data.max_train_tokens": optional(POSITIVE),
    "window.length": (lambda n: n >= SHORTEST_WINDOW, f"at least {SHORTEST_WINDOW}"),
    "model.layer_sizes": _SIZES,
    "optimizer.name": one_of("sgd", "adamw", "muon"),
    "optimizer.schedule": one_of("constant", "linear"),
    "sampled_softmax.share": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "sampled_softmax.words": (lambda n: n >= 2, "at least 2"),
    "averaging.start": one_of("epoch", "nonmonotone", "never"),
    "finetune.last_latent_dropout": optional(RATE),
    "finetune.stop": one_of("patience", "nonmonotone"),
}


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for a value that cannot work."""
    check_values(config, _RULES)
    check_one_radius(config)
    data, model = config.data, config.model
    needed = {"model.body": "transformer", "model.experts": 1, "data.tokenizer": "subwords"}
    for key, value in needed.items():
        if model.pretrained and config[key] != value:
            raise UserError(
                f"model.pretrained needs {key}={value}, not {config[key]}. Use --config=gpt2."
            )
    defaults = default_config()
    for key in ("data.subwords", "data.max_vocabulary", "data.min_count"):
        if model.pretrained and not config.init_from and config[key] != defaults[key]:
            raise UserError(f"{key} has no effect, since model.pretrained brings its tokenizer.")
    for key in ("model.layers", "model.heads", "model.feed_forward", "model.context"):
        if model.body != "transformer" and config[key] != defaults[key]:
            cure = "model.layer_sizes" if model.body == "lstm" else "model.options"
            raise UserError(f"{key} is for model.body=transformer. This body takes {cure}.")
    if data.subwords and data.tokenizer != "subwords":
        raise UserError("data.subwords needs data.tokenizer=subwords.")
    if data.tokenizer != "words" and (data.max_vocabulary or 256) < 256:
        raise UserError(
            f"data.max_vocabulary={data.max_vocabulary} cannot hold the 256 bytes of "
            f"data.tokenizer={data.tokenizer}. Raise it, or set data.tokenizer=words."
        )
