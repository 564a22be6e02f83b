"""The document models' config keys, their defaults and their variants.

The defaults are those of Glover's code. docs/documents.md describes every key.
"""

from typing import Any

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
    load_config,
    one_of,
    optional,
    parse_variants,
    shared_config,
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
_CONTRASTIVE_CONFIGS = ("adm:", "adm:tiny", "news20_best:", "news20_best:tiny")


def default_config() -> ConfigDict:
    """Every key of the document task, locked so that a mistyped one raises."""
    config = shared_config("documents")
    config.update(
        batch_size=64,
        steps=150_000,
        validate_every=500,
        patience=placeholder(int),
        checkpoint_every=5000,
        log_every=100,
        figures=True,
        data={
            "text_column": "text",
            "label_column": "label",
            "layout": "auto",
            "hold_out": "distinct",
            "word_rule": "any",
            "fold_unicode": True,
            "vocabulary": "",
            "hash_rare_words": True,
            "max_vocabulary": 2000,
            "ngram_size": 0,
            "keep_headers": True,
            "max_documents": placeholder(int),
            "weighting": "binary",
            "idf_power": 1.5,
        },
        model={
            "kind": "autoencoder",
            "size": 50,
            "leak": 0.2,
            "corruption": 0.4,
            "shared_mask": True,
            "centre": False,
            "word_dropout": 0.3,
            "temperature": 0.4,
        },
        adversary={"negatives": "generator", "margin": placeholder(float), "pull_away": 0.0},
        optimizer={
            "name": "adam",
            "learning_rate": 1e-4,
            "beta1": 0.5,
            "schedule": "constant",
            "weight_decay": 0.0,
        },
    )
    return config.lock()


def use_glovers_data(config: ConfigDict) -> None:
    """20 Newsgroups as the published curves had it: his 2,000 words, and headers kept."""
    config.data.update(name="news20", vocabulary="glover", fold_unicode=False)


def use_weighted_model(config: ConfigDict) -> None:
    """A denoising autoencoder of term weights, with a linear, centred code."""
    config.data.weighting = "tfidf"
    config.model.update(leak=1.0, corruption=0.7, shared_mask=False, centre=True)
    config.adversary.negatives = "none"
    config.optimizer.update(learning_rate=2e-3, beta1=0.9, schedule="linear")
    config.steps = 5000


def use_contrastive_model(config: ConfigDict) -> None:
    """Our best model: a linear code of words and n-grams, which tells documents apart."""
    use_weighted_model(config)
    config.data.update(max_vocabulary=30_000, ngram_size=4, idf_power=0.75)
    config.model.update(kind="auto", corruption=0.6)
    config.optimizer.update(learning_rate=0.01, weight_decay=1.0)
    config.update(batch_size=256, steps=1000, validate_every=250)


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


def model_kind(config: ConfigDict) -> str:
    """`model.kind`, where "auto" is contrastive unless an adversary needs an autoencoder."""
    if config.model.kind != "auto":
        return config.model.kind
    return "contrastive" if config.adversary.negatives == "none" else "autoencoder"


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


_RULES: dict[str, Rule] = {
    **SHARED_RULES,
    **dict.fromkeys(["steps", "validate_every", "data.max_vocabulary", "model.size"], POSITIVE),
    "patience": optional(POSITIVE),
    "data.max_documents": optional((lambda n: n >= 10, "at least 10")),
    "data.layout": one_of("auto", "splits", "labels", "flat"),
    "data.hold_out": one_of("distinct", "rows"),
    "data.word_rule": one_of("any", "english"),
    "data.ngram_size": (lambda n: n == 0 or 2 <= n <= 10, "0, or from 2 to 10"),
    "data.weighting": one_of("binary", "tfidf"),
    "data.idf_power": (lambda x: 0 <= x <= 4, "from 0 to 4"),
    "model.kind": one_of("auto", "contrastive", "autoencoder", "docnade", "docnade_tree"),
    "model.leak": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "model.corruption": RATE,
    "model.word_dropout": RATE,
    "model.temperature": POSITIVE,
    "adversary.negatives": one_of("generator", "none", "shuffled", "random"),
    "adversary.margin": optional(NOT_NEGATIVE),
    "adversary.pull_away": NOT_NEGATIVE,
    "optimizer.name": one_of("adam", "sgd"),
    "optimizer.learning_rate": POSITIVE,
    "optimizer.beta1": RATE,
    "optimizer.schedule": one_of("constant", "linear"),
    "optimizer.weight_decay": NOT_NEGATIVE,
}


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for a value that cannot work."""
    check_values(config, _RULES)
    if model_kind(config) == "contrastive" and config.batch_size < 2:
        raise UserError("The contrastive model compares documents, so batch_size must be above 1.")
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
