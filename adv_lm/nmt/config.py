"""The translators' config keys, their defaults and their variants.

The defaults are what the published recipes share. docs/translation.md describes every key.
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

WIDEST_BEAM = 100


def default_config() -> ConfigDict:
    """Every key of the translation task, locked so that a mistyped one raises."""
    config = shared_config("translation")
    config.update(
        batch_size=4096,
        row_multiple=1,
        steps=100_000,
        validate_every=placeholder(int),
        patience=placeholder(int),
        averaged_checks=10,
        dropout=0.3,
        label_smoothing=0.1,
        r_drop=0.0,
        rematerialise=placeholder(bool),
        attention="auto",
        data={
            "source": "de",
            "target": "en",
            "columns": "",
            "hold_out": "distinct",
            "lowercase": False,
            "spaces": "kept",
            "subwords": 10_000,
            "max_length": 256,
        },
        model={"layers": 6, "width": 512, "feed_forward": 2048, "heads": 8, "pre_norm": False},
        adversary={"alpha": 0.005, "epsilon": 0.0, "margin": 0.0, "gate": True, "input_noise": 0.0},
        optimizer={
            "name": "adamw",
            "learning_rate": 5e-4,
            "warmup_steps": 4000,
            "schedule": "inverse_sqrt",
            "weight_decay": 0.0,
        },
        decoding={"beam": 5, "length_offset": 0.0, "length_power": 1.0, "length_ratio": 2.0},
        evaluation={"tokenizer": "auto", "moses": "off"},
    )
    return config.lock()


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


_POSITIVE_KEYS = """steps row_multiple model.layers model.feed_forward model.heads
    optimizer.learning_rate decoding.length_ratio"""
_NOT_NEGATIVE_KEYS = """averaged_checks r_drop optimizer.warmup_steps optimizer.weight_decay
    decoding.length_offset decoding.length_power"""
_RULES: dict[str, Rule] = {
    **SHARED_RULES,
    **ADVERSARY_RULES,
    **dict.fromkeys(_POSITIVE_KEYS.split(), POSITIVE),
    **dict.fromkeys(_NOT_NEGATIVE_KEYS.split(), NOT_NEGATIVE),
    **dict.fromkeys(["dropout", "label_smoothing"], RATE),
    **dict.fromkeys(["validate_every", "patience"], optional(POSITIVE)),
    "rematerialise": optional((lambda _: True, "True or False")),
    "attention": one_of("auto", "xla", "cudnn"),
    "data.subwords": (lambda n: n >= 300, "at least 300, since 256 of them stand for bytes"),
    "data.hold_out": one_of("distinct", "rows"),
    "data.spaces": one_of("kept", "plain"),
    "data.max_length": (lambda n: 8 <= n <= 4096, "from 8 to 4096"),
    "model.width": (lambda n: n > 0 and n % 2 == 0, "an even number above 0"),
    "optimizer.name": one_of("adamw", "muon"),
    "optimizer.schedule": one_of("inverse_sqrt", "linear"),
    "decoding.beam": (lambda n: 1 <= n <= WIDEST_BEAM, f"from 1 to {WIDEST_BEAM}"),
    "evaluation.tokenizer": one_of("auto", "13a", "none", "intl", "char", "zh"),
    "evaluation.moses": one_of("off", "tokenised", "split_compounds"),
}


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for a value that cannot work."""
    check_values(config, _RULES)
    check_one_radius(config)
    model, data = config.model, config.data
    if model.width % model.heads:
        raise UserError(f"model.heads ({model.heads}) must divide model.width ({model.width}).")
    if not data.source or not data.target or data.source.lower() == data.target.lower():
        raise UserError("data.source and data.target must name two languages, such as de and en.")
    if config.batch_size < data.max_length:
        raise UserError(
            f"batch_size counts target tokens, so it must be at least data.max_length "
            f"({data.max_length}), not {config.batch_size}."
        )
