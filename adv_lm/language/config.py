"""The language models' config keys, their defaults and their variants.

The defaults are what the four published recipes share. docs/language.md describes every key.
"""

from collections.abc import Mapping

from ml_collections import ConfigDict

from adv_core.config import (
    NOT_NEGATIVE,
    POSITIVE,
    RATE,
    SHARED_KEYS,
    Key,
    Keys,
    Rule,
    at_least,
    between,
    check_values,
    one_of,
    parse_variants,
)
from adv_core.errors import UserError
from adv_lm.adversary_config import (
    ADVERSARY_KEYS,
    check_loss,
    switch_off_adversary,
    with_default_radius,
)

SHORTEST_WINDOW = 5
TRANSFORMERS = ("transformer", "llama")  # the built-in bodies that have a window

_SIZES: Rule = (
    lambda sizes: len(sizes) > 0 and all(isinstance(n, int) and n > 0 for n in sizes),
    "a list of whole numbers above 0",
)


def _is_transformer(config: ConfigDict) -> bool:
    return config.model.body in TRANSFORMERS


def _is_not_llama(config: ConfigDict) -> bool:
    return config.model.body != "llama"


def _is_pretrained(config: ConfigDict) -> bool:
    return _is_transformer(config) and bool(config.model.pretrained)


def _has_no_adapters(config: ConfigDict) -> bool:
    return not config.lora.rank


def _is_not_muon(config: ConfigDict) -> bool:
    return config.optimizer.name != "muon"


def _is_mixture(config: ConfigDict) -> bool:
    return config.model.experts > 1


def samples_softmax(config: ConfigDict) -> bool:
    """Whether training begins with the sampled softmax, which a mixture would learn to cheat."""
    return config.sampled_softmax.share > 0 and not _is_mixture(config)


def _plans_by_length(config: ConfigDict) -> bool:
    return config.optimizer.schedule != "constant" or samples_softmax(config)


def _has_steps(config: ConfigDict) -> bool:
    return config.steps is not None


def _fixes_epochs(config: ConfigDict) -> bool:
    """A run knows how many epochs it has reached only if it validates once in each."""
    counts_steps = _has_steps(config) or config.validate_every or config.epochs is None
    return counts_steps or _plans_by_length(config)


KEYS = Keys(
    {
        **SHARED_KEYS,
        **ADVERSARY_KEYS,
        "cpu_bfloat16": Key(True),
        "batch_size": Key(20, POSITIVE),
        "epochs": Key(
            1000,
            POSITIVE,
            resuming="free",
            fixed_if=_fixes_epochs,
            reached=lambda progress: len(progress.checks),
            chosen=True,
            ignored_if=_has_steps,
        ),
        "steps": Key(
            None,
            POSITIVE,
            int,
            resuming="free",
            fixed_if=_plans_by_length,
            reached=lambda progress: progress.step - progress.phase_start,
            chosen=True,
        ),
        "min_steps": Key(0, NOT_NEGATIVE, ignored_if=_has_steps),
        "validate_every": Key(None, POSITIVE, int, chosen=True),
        "rematerialise": Key(False, resuming="inert", ignored_if=_is_not_llama),
        "data.tokenizer": Key("words", one_of("words", "subwords", "bytes"), inherited=True),
        "data.subwords": Key(None, between(256, 1_000_000), int, inherited=True),
        "data.text_column": Key("text", resuming="reading"),
        "data.prompt_column": Key("", resuming="reading"),
        "data.response_column": Key("", resuming="reading"),
        "data.layout": Key("auto", one_of("auto", "splits", "flat"), resuming="reading"),
        "data.unit": Key("record", one_of("record", "line"), splits=True),
        "data.strip_labels": Key(False, splits=True),
        "data.hold_out": Key("blocks", one_of("blocks", "tail"), splits=True),
        "data.max_vocabulary": Key(None, at_least(3), int),
        "data.min_count": Key(1, POSITIVE),
        "data.max_train_tokens": Key(None, POSITIVE, int),
        "data.partial_shuffle": Key(False),
        "window.length": Key(70, at_least(SHORTEST_WINDOW)),
        "window.variable": Key(True, ignored_if=_is_transformer),
        "model.body": Key("lstm", inherited=True, names_code=True),
        "model.options": Key({}, inherited=True),  # the body's own hyperparameters
        "model.embedding_size": Key(400, POSITIVE, inherited=True, ignored_if=_is_pretrained),
        "model.layer_sizes": Key(
            (1150, 1150, 400), _SIZES, inherited=True, ignored_if=_is_transformer
        ),
        "model.experts": Key(1, POSITIVE, inherited=True),
        "model.tied": Key(True, inherited=True, ignored_if=_is_pretrained),
        "model.layers": Key(4, POSITIVE, inherited=True, ignored_if=_is_pretrained),
        "model.heads": Key(4, POSITIVE, inherited=True, ignored_if=_is_pretrained),
        "model.key_value_heads": Key(
            None, POSITIVE, int, inherited=True, ignored_if=_is_pretrained
        ),
        "model.rope": Key({}, inherited=True),  # the fields of `adv_lm.transformer.rotary.Rotary`
        "model.feed_forward": Key(None, POSITIVE, int, inherited=True, ignored_if=_is_pretrained),
        "model.context": Key(None, at_least(SHORTEST_WINDOW), int, inherited=True),
        "model.pretrained": Key("", inherited=True),
        "lora.rank": Key(0, NOT_NEGATIVE),
        "lora.scale": Key(2.0, POSITIVE, ignored_if=_has_no_adapters),
        "lora.targets": Key("", ignored_if=_has_no_adapters),
        "dropout.word": Key(0.1, RATE),
        "dropout.input": Key(0.4, RATE),
        "dropout.recurrent": Key(0.5, RATE, ignored_if=_is_transformer),
        "dropout.hidden": Key(0.2, RATE),
        "dropout.output": Key(0.4, RATE),
        "dropout.latent": Key(0.29, RATE),
        "penalty.activation": Key(2.0, NOT_NEGATIVE),
        "penalty.temporal": Key(1.0, NOT_NEGATIVE),
        "adversary.input_noise": Key(0.15, NOT_NEGATIVE),
        "optimizer.name": Key("sgd", one_of("sgd", "adam", "adamw", "muon")),
        "optimizer.learning_rate": Key(30.0, POSITIVE),
        "optimizer.schedule": Key("constant", one_of("constant", "linear", "cosine")),
        "optimizer.warmup_steps": Key(0, NOT_NEGATIVE),
        "optimizer.clip_norm": Key(0.25, POSITIVE),
        "optimizer.weight_decay": Key(1.2e-6, NOT_NEGATIVE),
        "optimizer.embedding_factor": Key(1.0, POSITIVE, ignored_if=_is_not_muon),
        "optimizer.embedding_l2": Key(0.0, NOT_NEGATIVE, ignored_if=_is_not_muon),
        "sampled_softmax.share": Key(0.0, between(0, 1), ignored_if=_is_mixture),
        "sampled_softmax.words": Key(
            1024, at_least(2), ignored_if=lambda config: not samples_softmax(config)
        ),
        "averaging.start": Key("epoch", one_of("epoch", "nonmonotone", "never")),
        "averaging.epoch": Key(200, NOT_NEGATIVE),
        "averaging.interval": Key(5, POSITIVE),
        "averaging.patience": Key(50, POSITIVE),
        "finetune.rounds": Key(0, NOT_NEGATIVE),
        "finetune.learning_rate": Key(30.0, POSITIVE),
        "finetune.last_latent_dropout": Key(None, RATE, float),
        "finetune.stop": Key("patience", one_of("patience", "nonmonotone")),
        "evaluation.valid_columns": Key(10, POSITIVE),
        "evaluation.test_columns": Key(1, POSITIVE),
        "evaluation.generate": Key(False, resuming="scoring"),
        "dynamic.enabled": Key(True, resuming="scoring"),
        "dynamic.tune": Key(True),
        "dynamic.tune_tokens": Key(20_000, POSITIVE),
        "dynamic.rate": Key(5e-5, NOT_NEGATIVE),
        "dynamic.decay": Key(1.5e-3, NOT_NEGATIVE),
        "dynamic.floor": Key(2e-5, POSITIVE),
        "dynamic.bias_factor": Key(1.0, NOT_NEGATIVE),
        "cache.enabled": Key(False, resuming="scoring"),
        "cache.tune_tokens": Key(20_000, POSITIVE),
    }
)


def default_config() -> ConfigDict:
    """Every key of a language model, locked so that a mistyped one raises."""
    config = KEYS.defaults("lstm")  # the task's name in stored runs, whatever the body
    return with_default_radius(config, by_kind=False).lock()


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
    if _is_transformer(config):
        config.model.update(layers=2, heads=2)
    config.model.experts = min(config.model.experts, 3)
    config.update(epochs=3, min_steps=0, max_eval_batches=10, log_every=1, checkpoint_every=50)
    config.batch_size = min(config.batch_size, 15)
    config.data.max_train_tokens = 8000
    config.data.max_vocabulary = None if config.model.pretrained else 1000
    config.window.length = 12
    config.optimizer.warmup_steps = min(config.optimizer.warmup_steps, 5)
    if config.optimizer.name != "sgd" and not config.model.pretrained:
        # So that it learns something in its few steps.
        config.optimizer.learning_rate = 0.02 if _is_transformer(config) else 0.06
    config.averaging.update(epoch=1, interval=1)
    config.finetune.rounds = min(config.finetune.rounds, 1)
    if config.sampled_softmax.share:
        config.sampled_softmax.words = 200
    config.dynamic.tune_tokens = 200


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for a value that cannot work."""
    check_values(config, KEYS.rules())
    check_loss(config)
    data, model = config.data, config.model
    needed = {"model.body": TRANSFORMERS, "model.experts": (1,), "data.tokenizer": ("subwords",)}
    for key, values in needed.items():
        if model.pretrained and config[key] not in values:
            raise UserError(
                f"model.pretrained needs {key}={values[0]}, not {config[key]}. Use --config=gpt2 "
                "or llama."
            )
    for key in ("data.subwords", "data.max_vocabulary", "data.min_count"):
        if model.pretrained and not config.init_from and config[key] != KEYS[key].default:
            raise UserError(f"{key} has no effect, since model.pretrained brings its tokenizer.")
    for key in ("model.layers", "model.heads", "model.feed_forward", "model.context"):
        if not _is_transformer(config) and config[key] != KEYS[key].default:
            cure = "model.layer_sizes" if model.body == "lstm" else "model.options"
            raise UserError(f"{key} is for model.body=transformer. This body takes {cure}.")
    if not (model.pretrained or config.init_from):  # which bring their own body and sizes
        _check_untrained(config)
    if (data.prompt_column or data.response_column) and not data.path:
        raise UserError("data.prompt_column and data.response_column need a data.path.")
    if data.subwords and data.tokenizer != "subwords":
        raise UserError("data.subwords needs data.tokenizer=subwords.")
    if data.tokenizer != "words" and (data.max_vocabulary or 256) < 256:
        raise UserError(
            f"data.max_vocabulary={data.max_vocabulary} cannot hold the 256 bytes of "
            f"data.tokenizer={data.tokenizer}. Raise it, or set data.tokenizer=words."
        )


def _check_untrained(config: ConfigDict) -> None:
    model = config.model
    if config.lora.rank:
        raise UserError(
            "lora.rank freezes trained weights, so it needs model.pretrained or init_from. To "
            "train from scratch, set lora.rank=0."
        )
    if _is_not_llama(config) and (model.key_value_heads or model.rope):
        raise UserError("model.key_value_heads and model.rope are for model.body=llama.")
    if _is_transformer(config) and model.embedding_size % model.heads:
        raise UserError(
            f"model.embedding_size ({model.embedding_size}) must be a multiple of "
            f"model.heads ({model.heads})."
        )
    if (model.context or 0) > config.window.length:
        raise UserError(
            f"model.context={model.context} has positions that window.length="
            f"{config.window.length} would never train. Raise window.length instead."
        )
