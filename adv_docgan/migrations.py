"""What brings a stored document run, its index and a pickled estimator to today's format."""

from typing import Any

import numpy as np

from adv_core.config import flatten
from adv_core.migrations import FORMAT_VERSION, Step, migrate_settings
from adv_docgan.search import Index
from adv_docgan.topics import main_topics

STEPS = {
    2: Step(
        added={
            "data.ngram_size": 0,
            "model.word_dropout": 0.3,
            "model.temperature": 0.4,
            "optimizer.name": "adam",
            "optimizer.weight_decay": 0.0,
        },
        kept={"data.hold_out": "rows", "data.word_rule": "english"},
    ),
    # A stored run has its vocabulary, so the key that chooses a new one changes nothing for it.
    3: Step(
        added={
            "data.hash_rare_words": True,
            "data.layout": "auto",
            "data.id_column": "",
            "data.vector_column": "",
            "model.encoder": "",
            "head.encoder_share": None,
            "head.neighbours": None,
            "head.steps": None,
        },
        kept={"data.fold_unicode": False, "adversary.learned_scale": True},
    ),
}

_KINDS = {"Projection": "contrastive", "Autoencoder": "autoencoder", "DocNADE": "docnade"}


def migrate_index(stored: dict[str, Any], blank_code: np.ndarray) -> Index:
    """Returns the index whose files hold these arrays and lists.

    Before format 3 it had no test documents and no topics, and a document with no known word had
    `blank_code` less the origin. Format 1 also had `snippets`.
    """
    if "topics" in stored:
        return Index(**stored)
    is_blank = np.isclose(stored["vectors"], blank_code - stored["origin"]).all(axis=1)
    vectors = np.where(is_blank[:, None], 0, stored["vectors"])
    return Index(
        origin=stored["origin"],
        vectors=vectors,
        topics=main_topics(vectors),
        in_database=np.ones(len(vectors), bool),
        sources=stored["sources"],
        labels=stored["labels"],
        snippets=stored.get("snippets", ()),
        is_complete=False,
    )


def migrate_estimator(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a pickled estimator's state in today's format."""
    state = dict(state) if "format_version" in state else _plain_state(state)
    version = state.pop("format_version")
    if version > FORMAT_VERSION:
        raise ValueError(f"This estimator has format version {version}. Upgrade advtext.")
    state.setdefault("encoder", None)
    if isinstance(state["config"], dict):
        state["config"] = migrate_settings(state["config"], version)
    if "_fitted" in state:
        settings = migrate_settings(state["_fitted"]["settings"], version)
        state["_fitted"] = state["_fitted"] | {"settings": settings}
    return state


def _plain_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes that formats 1 and 2 pickled, as plain values.

    They do not say which of the two they are, and format 2's step leaves the keys that it finds.
    Their objects are only read, but unpickling needs the classes `Encoder`, `BagOfWords` and those
    of `_KINDS` to stay in their modules.
    """
    state = attributes | {"format_version": 1}
    if not isinstance(state["config"], str | None):
        state["config"] = flatten(state["config"])
    if "_encoder" not in state:
        return state
    encoder = vars(state.pop("_encoder"))
    bag, model = vars(encoder["bag"]), encoder["model"]
    settings = {
        "task": "documents",
        "model.kind": _KINDS[type(model).__name__],  # DocNADE's tree is no part of its encoder
        "model.size": state.pop("_n_features_out"),
        "model.leak": vars(model).get("leak", 1.0),
        "data.weighting": encoder["weighting"],
        "data.word_rule": encoder.get("word_rule", "english"),
    }
    state["_fitted"] = {
        "settings": settings,
        "bag": {name: bag[name] for name in ("words", "weights", "ngrams") if name in bag},
        "params": state.pop("_params"),
        "origin": state.pop("_origin"),
        # A pipeline's later steps were fitted to what it gave for a text with no known word.
        "keeps_blank_codes": True,
    }
    return state
