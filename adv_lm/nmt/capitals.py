"""Subwords in capitals, which learn from their ordinary twins.

Subwords that were learned from ordinary text spell a sentence in capitals letter by letter, and a
model would have to learn each word again. Here ▁DOG is a subword, whose vector is ▁dog's plus an
offset that all capitals share.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
import optax
from jax import Array
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from adv_lm.nmt.config import FEWEST_SUBWORDS
from adv_lm.tokenizers.subwords import WORD_START, Subwords

Recase = Callable[[str], str]

_WITHOUT_ACCENTS = str.maketrans("ΆΈΉΊΌΎΏ", "ΑΕΗΙΟΥΩ")  # as Greek capitals are written


def case_rules(texts: Sequence[str]) -> tuple[Recase, Recase]:
    """Returns the functions to capitals and to lower case, for the language of these texts.

    >>> [case_rules([text])[0](text) for text in ("iki kız", "ist weiß", "καλά")]
    ['İKİ KIZ', 'IST WEISS', 'ΚΑΛΑ']
    """
    if 10 * sum("ı" in text for text in texts) > len(texts):  # Turkish, or a relative
        return (
            lambda text: text.replace("i", "İ").upper(),
            lambda text: text.replace("İ", "i").replace("I", "ı").lower(),
        )
    return lambda text: text.upper().translate(_WITHOUT_ACCENTS), str.lower


def learn_with_twins(
    learn: Callable[[int], Subwords], sources: Sequence[str], size: int, lowercase: bool
) -> Subwords:
    """Returns at most `size` subwords, of which up to a third are the sources' in capitals.

    A twin has its subword's score, which orders the merges, so both spellings split alike. Each
    digit is a subword of its own, so that copying one number teaches all.
    """
    upper, _ = case_rules(sources)
    has_case = not lowercase and 2 * sum(upper(text) != text for text in sources) > len(sources)
    subwords = learn(min(size, max(FEWEST_SUBWORDS, 2 * size // 3)) if has_case else size)
    model = ModelProto.FromString(subwords.model)
    for index, one in reversed(list(enumerate(model.pieces))):
        if one.type == one.NORMAL and len(one.piece) > 1 and any(map(str.isdecimal, one.piece)):
            del model.pieces[index]
    used = " ".join(itertools.compress(subwords, _counts(subwords, sources)))
    steps = [one for one in model.pieces if one.type == one.NORMAL and one.piece in used]
    known = {one.piece: one for one in model.pieces}
    for one in sorted(steps, key=lambda one: len(one.piece) > 1):  # the characters come first
        twin = upper(one.piece)
        if twin in known:
            known[twin].score = max(known[twin].score, one.score)
        elif has_case and len(known) < size:
            known[twin] = model.pieces.add(piece=twin, score=one.score)
    return Subwords(model.SerializeToString(), lowercase)


def ordinary_twins(subwords: Subwords, sources: Sequence[str]) -> np.ndarray:
    """[V] for a subword in capitals, the sources' commonest spelling of it; for others, itself.

    One capital at a word's start is ordinary spelling, so it has no twin.
    """
    upper, _ = case_rules(sources)
    ids = {piece: i for i, piece in enumerate(subwords)}
    commonest: dict[str, int] = {}
    for i in np.argsort(-_counts(subwords, sources), kind="stable"):
        commonest.setdefault(upper(subwords.tokens[i]), i)
    twins_V = np.arange(len(subwords))
    for piece, i in commonest.items():
        is_initial = len(piece) == 2 and piece.startswith(WORD_START)
        if piece in ids and not is_initial:
            twins_V[ids[piece]] = i
    return twins_V


def tie_twins(
    optimizer: optax.GradientTransformation, twins_V: np.ndarray
) -> optax.GradientTransformation:
    """Trains each embedding in capitals as its ordinary twin's plus one shared offset.

    The optimiser sees the offset in the first such row, and no gradient in the others. The stored
    embedding stays a plain table, so decoding and exports need to know nothing of this.
    """
    is_tied_V = twins_V != np.arange(len(twins_V))
    if not is_tied_V.any():
        return optimizer
    first = int(is_tied_V.argmax())

    def expand(free_VD: Array) -> Array:
        return free_VD[twins_V] + is_tied_V[:, None] * free_VD[first]

    def update(gradients: Any, state: optax.OptState, params: Any) -> tuple[Any, optax.OptState]:
        table_VD = params["embedding"]
        free_VD = table_VD.at[first].subtract(table_VD[twins_V[first]])
        (gradient_VD,) = jax.linear_transpose(expand, free_VD)(gradients["embedding"])
        updates: Any
        updates, state = optimizer.update(
            {**gradients, "embedding": gradient_VD}, state, {**params, "embedding": free_VD}
        )
        return {**updates, "embedding": expand(updates["embedding"])}, state

    return optax.GradientTransformation(optimizer.init, cast(optax.TransformUpdateFn, update))


def _counts(subwords: Subwords, texts: Sequence[str]) -> np.ndarray:
    return np.bincount(np.concatenate(subwords.encode(texts)), minlength=len(subwords))
