"""The document models' config keys, their defaults and their variants.

The defaults are those of Glover's code. docs/documents.md describes every key.
"""

import math
from typing import Any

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
    flatten,
    load_config,
    one_of,
    parse_variants,
)
from adv_core.errors import UserError

__all__ = [
    "default_config",
    "names_an_autoencoder",
    "use_contrastive_model",
    "use_glovers_data",
    "use_weighted_model",
    "with_variant",
]

_VARIANTS = ("tiny", "autoencoder", "paper")
_MAX_TINY_RATE = 0.02
_MIN_PASSES, _HEAD_PASSES = 8, 15  # over the training documents
_CONTRASTIVE_CONFIGS = ("adm:", "adm:tiny", "news20_best:", "news20_best:tiny")
_NGRAM_SIZE: Rule = (lambda n: n == 0 or 2 <= n <= 10, "0, or from 2 to 10")
_KIND = one_of("auto", "contrastive", "autoencoder", "docnade", "docnade_tree")


def model_kind(config: ConfigDict) -> str:
    """`model.kind`, where "auto" is contrastive unless an adversary needs an autoencoder."""
    if config.model.kind != "auto":
        return config.model.kind
    return "contrastive" if config.adversary.negatives == "none" else "autoencoder"


def is_joined(config: ConfigDict) -> bool:
    """Whether documents have a vector from outside too, and so the model has a head."""
    return bool(config.model.encoder or config.data.vector_column)


def _has_no_head(config: ConfigDict) -> bool:
    return not is_joined(config)


def _is_contrastive(config: ConfigDict) -> bool:
    return model_kind(config) == "contrastive"


def _is_not_contrastive(config: ConfigDict) -> bool:
    return not _is_contrastive(config)


def _has_no_adversary(config: ConfigDict) -> bool:
    return config.adversary.negatives == "none"


def _has_given_words(config: ConfigDict) -> bool:
    return bool(config.data.vocabulary)


KEYS = Keys(
    {
        **SHARED_KEYS,
        "checkpoint_every": SHARED_KEYS["checkpoint_every"]._replace(default=5000),
        "log_every": SHARED_KEYS["log_every"]._replace(default=100),
        "precision": SHARED_KEYS["precision"]._replace(ignored_if=_is_contrastive),
        "batch_size": Key(64, POSITIVE),
        "steps": Key(
            150_000,
            POSITIVE,
            resuming="free",
            fixed_if=lambda config: config.optimizer.schedule != "constant" or is_joined(config),
            reached=lambda progress: progress.step,
            chosen=True,
        ),
        "validate_every": Key(500, POSITIVE, chosen=True),
        "patience": Key(None, POSITIVE, int, resuming="free", ignored_if=is_joined),
        "figures": Key(True, resuming="free"),
        "data.text_column": Key("text", resuming="reading"),
        "data.label_column": Key("label", resuming="reading"),
        "data.id_column": Key("", resuming="reading"),
        "data.vector_column": Key("", resuming="reading"),
        "data.layout": Key("auto", one_of("auto", "splits", "labels", "flat"), resuming="reading"),
        "data.hold_out": Key("distinct", one_of("distinct", "rows"), splits=True),
        "data.word_rule": Key("any", one_of("any", "english"), inherited=True),
        "data.fold_unicode": Key(True, inherited=True),
        "data.vocabulary": Key(""),
        "data.hash_rare_words": Key(True, ignored_if=_has_given_words),
        "data.max_vocabulary": Key(2000, POSITIVE, ignored_if=_has_given_words),
        "data.ngram_size": Key(0, _NGRAM_SIZE, inherited=True, ignored_if=_has_given_words),
        "data.keep_headers": Key(True),
        "data.max_documents": Key(None, at_least(10), int),
        "data.weighting": Key("binary", one_of("binary", "tfidf")),
        "data.idf_power": Key(1.5, between(0, 4)),
        "model.kind": Key("autoencoder", _KIND, inherited=True, automatic=model_kind),
        "model.encoder": Key(""),
        "model.size": Key(50, POSITIVE, inherited=True),
        "model.leak": Key(0.2, between(0, 1), ignored_if=_is_contrastive),
        "model.corruption": Key(0.4, RATE),
        "model.shared_mask": Key(True, ignored_if=_is_contrastive),
        "model.centre": Key(False),
        "model.word_dropout": Key(0.3, RATE, ignored_if=_is_not_contrastive),
        "model.temperature": Key(0.4, POSITIVE, ignored_if=_is_not_contrastive),
        "head.encoder_share": Key(
            None, between(0, 1), float, inherited=True, chosen=True, ignored_if=_has_no_head
        ),
        "head.neighbours": Key(None, POSITIVE, int, chosen=True, ignored_if=_has_no_head),
        "head.steps": Key(None, POSITIVE, int, chosen=True, ignored_if=_has_no_head),
        "adversary.negatives": Key("generator", one_of("generator", "none", "shuffled", "random")),
        "adversary.margin": Key(None, NOT_NEGATIVE, float, ignored_if=_has_no_adversary),
        "adversary.pull_away": Key(0.0, NOT_NEGATIVE, ignored_if=_has_no_adversary),
        "adversary.learned_scale": Key(False, inherited=True, ignored_if=_has_no_adversary),
        "optimizer.name": Key("adam", one_of("adam", "sgd")),
        "optimizer.learning_rate": Key(1e-4, POSITIVE),
        "optimizer.beta1": Key(0.5, RATE),
        "optimizer.schedule": Key("constant", one_of("constant", "linear")),
        "optimizer.weight_decay": Key(0.0, NOT_NEGATIVE),
    }
)


def default_config() -> ConfigDict:
    """Every key of a document model, locked so that a mistyped one raises."""
    return KEYS.defaults("documents").lock()


def use_glovers_data(config: ConfigDict) -> None:
    """20 Newsgroups as the published curves had it: his 2,000 words, and headers kept."""
    config.data.update(name="news20", vocabulary="glover", fold_unicode=False)


def use_weighted_model(config: ConfigDict) -> None:
    """A denoising autoencoder of term weights, with a linear, centred code."""
    config.data.weighting = "tfidf"
    config.model.update(leak=1.0, corruption=0.7, shared_mask=False, centre=True)
    config.adversary.update(negatives="none", learned_scale=True)
    config.optimizer.update(learning_rate=2e-3, beta1=0.9, schedule="linear")
    config.steps = 5000


def use_contrastive_model(config: ConfigDict) -> None:
    """Our best model: a linear code of words and n-grams, which tells documents apart."""
    use_weighted_model(config)
    config.data.update(max_vocabulary=30_000, ngram_size=4, idf_power=0.75)
    config.model.update(kind="auto", corruption=0.6)
    config.optimizer.update(learning_rate=0.01, weight_decay=1.0)
    config.update(batch_size=256, steps=None, validate_every=None)


def settings_for(config: ConfigDict, documents: int) -> dict[str, Any]:
    """Returns the steps and the like that suit so many distinct training documents.

    >>> settings_for(load_config("adm"), 9000), settings_for(load_config("adm"), 200_000)
    ({'steps': 1000, 'validate_every': 250}, {'steps': 7000, 'validate_every': 1750})
    """
    steps_per_pass = documents / config.batch_size
    steps = 1000 * math.ceil(_MIN_PASSES * steps_per_pass / 1000)
    # A validation encodes every document, so their number must not grow with the collection.
    settings = {"steps": steps, "validate_every": max(250, min(steps, config.steps or steps) // 4)}
    if is_joined(config):
        settings["head.neighbours"] = min(20, math.ceil(documents / 100))
        settings["head.steps"] = 100 * math.ceil(_HEAD_PASSES * steps_per_pass / 100)
    return settings


def names_an_autoencoder(variant: str) -> bool:
    """Whether a variant asks for an autoencoder: `:autoencoder`, or Glover's `:paper`."""
    return not {"autoencoder", "paper"}.isdisjoint(parse_variants(variant, _VARIANTS))


def autoencoder_settings(config: ConfigDict) -> dict[str, Any]:
    """Returns what `:autoencoder` would change in a contrastive config, but for the user's keys.

    The user's are those in which it differs from the nearest shipped config.
    """
    given = flatten(config)
    shipped = {name: flatten(load_config(name)) for name in _CONTRASTIVE_CONFIGS}
    unchanged = {name: dict(given.items() & shipped[name].items()) for name in shipped}
    nearest = max(shipped, key=lambda name: len(unchanged[name]))
    tuned = flatten(load_config(f"{nearest},autoencoder"))
    return {key: x for key, x in tuned.items() if key in unchanged[nearest] and x != given[key]}


def with_variant(config: ConfigDict, variant: str) -> ConfigDict:
    """Applies `:paper`, Glover's model and training on the config's data, and `:tiny`."""
    names = parse_variants(variant, _VARIANTS)
    if "paper" in names:
        paper = default_config().to_dict()
        keys = ("steps", "patience", "micro_batch_size", "model", "adversary", "optimizer")
        config.update({key: paper[key] for key in keys})
        config.data.weighting = paper["data"]["weighting"]
    if "tiny" in names:
        config.update(steps=300, validate_every=100, checkpoint_every=100, log_every=1)
        config.batch_size = 15
        if config.optimizer.name == "adam":  # so that it learns something in its few steps
            rate = 10 * config.optimizer.learning_rate
            config.optimizer.learning_rate = min(rate, _MAX_TINY_RATE)
        config.data.update(max_documents=500, max_vocabulary=500)
    return config


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for a value that cannot work."""
    check_values(config, KEYS.rules())
    if _is_contrastive(config) and config.batch_size < 2:
        raise UserError("The contrastive model compares documents, so batch_size must be above 1.")
    if config.model.encoder and config.data.vector_column:
        raise UserError(
            "Give model.encoder or data.vector_column, not both. For the latter, use --config=adm."
        )
    if is_joined(config) and not _is_contrastive(config):
        raise UserError(
            "model.encoder and data.vector_column need the contrastive model, which has no "
            "adversary. Use --config=adm."
        )
    if config.adversary.negatives == "none":
        return
    if model_kind(config) != "autoencoder":
        raise UserError(
            f"model.kind={config.model.kind} has no adversary. Set adversary.negatives=none."
        )
    if config.micro_batch_size:
        raise UserError(
            "The adversary uses statistics of the whole batch, so it cannot be split. "
            "Set micro_batch_size=None."
        )
