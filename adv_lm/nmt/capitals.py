"""Subwords in capitals, which learn from their ordinary twins.

Subwords that were learned from ordinary text spell a sentence in capitals letter by letter, and a
model would have to learn each word again. Here ▁DOG is a subword, and its vector follows ▁dog's.
"""

from collections.abc import Callable, Sequence

import numpy as np
import optax
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from adv_core.state import Params
from adv_lm.nmt.config import FEWEST_SUBWORDS
from adv_lm.tokenizers.subwords import Subwords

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
    subwords = learn(max(FEWEST_SUBWORDS, 2 * size // 3) if has_case else size)
    model = ModelProto.FromString(subwords.model)
    for index, one in reversed(list(enumerate(model.pieces))):
        if one.type == one.NORMAL and len(one.piece) > 1 and any(map(str.isdecimal, one.piece)):
            del model.pieces[index]
    used = " ".join(subwords.tokens[i] for i in np.flatnonzero(_counts(subwords, sources)))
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
    """[V] for a subword of several capitals, the sources' commonest spelling of it; else itself."""
    upper, _ = case_rules(sources)
    ids, twins_V = {piece: i for i, piece in enumerate(subwords)}, np.arange(len(subwords))
    for i in np.argsort(_counts(subwords, sources), kind="stable"):
        twin = upper(subwords.tokens[i])
        if twin in ids and sum(map(str.isupper, twin)) > 1:
            twins_V[ids[twin]] = i
    return twins_V


def follow_twins(twins_V: np.ndarray) -> optax.GradientTransformation:
    """Adds its twin's update to each embedding's own, which then only learns how the two differ."""
    has_twin_V1 = (twins_V != np.arange(len(twins_V)))[:, None]

    def follow(updates: Params, _: Params | None) -> Params:
        own_VD = updates["embedding"]
        return {**updates, "embedding": own_VD + has_twin_V1 * own_VD[twins_V]}

    return optax.stateless(follow)


def _counts(subwords: Subwords, texts: Sequence[str]) -> np.ndarray:
    return np.bincount(np.concatenate(subwords.encode(texts)), minlength=len(subwords))
