"""The translators' config keys, their defaults and their variants.

The defaults are what the published recipes share. docs/translation.md describes every key.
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
    between,
    check_values,
    one_of,
    parse_variants,
)
from adv_core.errors import UserError
from adv_lm.adversary_config import (
    ADVERSARY_KEYS,
    check_loss,
    has_own_loss,
    switch_off_adversary,
    with_default_radius,
)

WIDEST_BEAM, FEWEST_SUBWORDS = 100, 300

_EVEN: Rule = (lambda n: n > 0 and n % 2 == 0, "an even number above 0")
_HOLDS_BYTES: Rule = (
    lambda n: n >= FEWEST_SUBWORDS,
    "at least 300, since 256 of them stand for bytes",
)

KEYS = Keys(
    {
        **SHARED_KEYS,
        **ADVERSARY_KEYS,
        "batch_size": Key(4096, POSITIVE, chosen=True),
        "cpu_bfloat16": Key(True),
        "row_multiple": Key(1, POSITIVE),
        "steps": Key(100_000, POSITIVE, chosen=True),
        "validate_every": Key(None, POSITIVE, int, chosen=True),
        "patience": Key(None, POSITIVE, int),
        "averaged_checks": Key(10, NOT_NEGATIVE),
        "dropout": Key(0.3, RATE, chosen=True),
        "label_smoothing": Key(0.1, RATE),
        "r_drop": Key(0.0, NOT_NEGATIVE),
        "rematerialise": Key(None, type=bool, resuming="inert"),
        "attention": Key("auto", one_of("auto", "xla", "cudnn"), resuming="free"),
        "data.source": Key("de"),
        "data.target": Key("en"),
        "data.columns": Key("", resuming="reading"),
        "data.hold_out": Key("distinct", one_of("distinct", "rows"), splits=True),
        "data.lowercase": Key(False, inherited=True),
        "data.spaces": Key("kept", one_of("kept", "plain")),
        "data.varied": Key(0.0, between(0, 1), chosen=True),
        "data.subwords": Key(10_000, _HOLDS_BYTES, chosen=True),
        "data.max_length": Key(256, between(8, 4096), chosen=True),
        "model.layers": Key(6, POSITIVE, inherited=True, chosen=True),
        "model.width": Key(512, _EVEN, inherited=True, chosen=True),
        "model.feed_forward": Key(2048, POSITIVE, inherited=True, chosen=True),
        "model.heads": Key(8, POSITIVE, inherited=True, chosen=True),
        "model.pre_norm": Key(False, inherited=True),
        "adversary.input_noise": Key(0.0, NOT_NEGATIVE),
        "optimizer.name": Key("adamw", one_of("adamw", "muon"), chosen=True),
        "optimizer.learning_rate": Key(5e-4, POSITIVE, chosen=True),
        "optimizer.warmup_steps": Key(4000, NOT_NEGATIVE, chosen=True),
        "optimizer.schedule": Key("inverse_sqrt", one_of("inverse_sqrt", "linear")),
        "optimizer.weight_decay": Key(0.0, NOT_NEGATIVE, chosen=True),
        "decoding.beam": Key(5, between(1, WIDEST_BEAM), resuming="scoring"),
        "decoding.length_offset": Key(0.0, NOT_NEGATIVE, resuming="scoring"),
        "decoding.length_power": Key(1.0, NOT_NEGATIVE, resuming="scoring"),
        "decoding.length_ratio": Key(2.0, POSITIVE, resuming="scoring"),
        "evaluation.tokenizer": Key("auto", one_of("auto", "13a", "none", "intl", "char", "zh")),
        "evaluation.moses": Key("off", one_of("off", "tokenised", "split_compounds")),
    }
)


def default_config() -> ConfigDict:
    """Every key of a translator, locked so that a mistyped one raises."""
    return with_default_radius(KEYS.defaults("translation"), by_kind=False).lock()


def use_iwslt14(config: ConfigDict) -> None:
    """IWSLT14 German to English: its data, training and scoring."""
    config.data.update(name="iwslt14", lowercase=True)
    config.optimizer.weight_decay = 1e-4
    config.patience = 10
    config.evaluation.moses = "tokenised"


def use_wmt14(config: ConfigDict) -> None:
    """WMT14 English to German: its data, training and scoring."""
    config.data.update(name="wmt14", source="en", target="de", subwords=32_768)
    config.update(batch_size=25_000, row_multiple=32, validate_every=2000)
    config.decoding.update(beam=4, length_offset=5.0, length_power=0.6)
    config.evaluation.moses = "split_compounds"


def with_variant(
    config: ConfigDict, variant: str, full: Mapping[str, object] | None = None
) -> ConfigDict:
    """Applies `:full`, `:baseline` and `:tiny`.

    Args:
      config: the adversarial recipe.
      variant: the names after the colon, separated by commas.
      full: by dotted key, the published recipe, where the config has a quicker one.
    """
    known = ("tiny", "baseline", "full") if full else ("tiny", "baseline")
    names = parse_variants(variant, known)
    if full and "full" in names:
        config.update_from_flattened_dict(full)
    if "baseline" in names:
        switch_off_adversary(config)
    if "tiny" in names:
        config.model.update(layers=1, width=32, feed_forward=64, heads=2)
        config.data.update(subwords=500, max_length=64)
        config.update(steps=60, validate_every=10, averaged_checks=1, checkpoint_every=20)
        config.update(batch_size=15 * 64, max_eval_batches=1, log_every=1)
        config.optimizer.update(learning_rate=0.01, warmup_steps=10)
    return with_default_radius(config)


def batch_rows(config: ConfigDict) -> int:
    """The most rows in a training batch: a multiple of `row_multiple`, if there are so many."""
    rows = config.batch_size // config.data.max_length
    return rows - rows % config.row_multiple or rows


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for a value that cannot work."""
    check_values(config, KEYS.rules())
    check_loss(config)
    if config.r_drop and has_own_loss(config):
        raise UserError(
            f"r_drop={config.r_drop} has its own fused loss, so it cannot be used with "
            f"loss.name={config.loss.name}. Set r_drop=0."
        )
    model, data = config.model, config.data
    if model.width and model.heads and model.width % model.heads:
        raise UserError(f"model.heads ({model.heads}) must divide model.width ({model.width}).")
    if not data.source or not data.target or data.source.lower() == data.target.lower():
        raise UserError("data.source and data.target must name two languages, such as de and en.")
    if config.batch_size and data.max_length and config.batch_size < data.max_length:
        raise UserError(
            f"batch_size counts target tokens, so it must be at least data.max_length "
            f"({data.max_length}), not {config.batch_size}."
        )
