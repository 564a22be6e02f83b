"""Training pairs varied as real text is: in capitals, with no full stop, or with things to copy.

Shape key: N pairs, V vocabulary.
"""

import random
from collections.abc import Sequence

import numpy as np
import regex
from scipy import sparse

from adv_core.state import Batch
from adv_lm.data.rows import TrainingBatches
from adv_lm.nmt.capitals import case_rules
from adv_lm.nmt.data.pairs import Pair
from adv_lm.nmt.stand_ins import has_stand_ins, masked_pair
from adv_lm.nmt.verbatim import Verbatim
from adv_lm.tokenizers.subwords import WORD_START, Subwords

_LEAST_DICE = 0.3
_MASKED = 0.35  # of the varied pairs
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Yi}\p{lb=SA}\p{lb=CJ}]"
_IN_WORD = regex.compile(rf"(?!{_UNSPACED})[\w'’-]")
_IS_CODE = regex.compile(r"[@/\\{}<>%$=_]|\w\.\w")  # a placeholder or an address has a fixed case
_FULL_STOP = regex.compile(r"(?<![.\s])\s?[.。．।۔։።။។]$")


class Variation:
    """Varies a share of the training pairs, as a function of the seed and the step.

    Args:
      subwords: the run's.
      sample: some of the corpus's pairs, which show how its languages are written.
      share: of the pairs that are varied.
      seed: the run's.
    """

    def __init__(self, subwords: Subwords, sample: Sequence[Pair], share: float, seed: int) -> None:
        self._subwords, self._share, self._seed = subwords, share, seed
        sources, targets = zip(*sample, strict=True)
        self._cases = (str, *case_rules(sources), str.capitalize)
        self._partners = partners(subwords, sources, targets)
        self._verbatim = Verbatim(sample)
        self._masked_share = _MASKED if has_stand_ins(subwords) else 0.0

    def batch_at(self, batches: TrainingBatches, step: int) -> Batch:
        """Returns a step's batch, in its usual shape. A few of its pairs make room for items."""
        chance = random.Random(f"{self._seed} {step}")
        pairs = batches.examples_at(step)
        chance.shuffle(pairs)
        chosen = [index for index in range(len(pairs)) if chance.random() < self._share]
        ids = self._subwords.encode([text for i in chosen for text in self.vary(pairs[i], chance)])
        for index, source, target in zip(chosen, ids[::2], ids[1::2], strict=True):
            if max(len(source), len(target)) <= batches.row_length:
                pairs[index] = [source, target]
        return batches.batch_of(pairs)

    def vary(self, ids: Sequence[list[int]], chance: random.Random) -> Pair:
        """Returns a pair's texts, varied. Only the source changes its case."""
        source, target = map(self._subwords.decode, ids)
        (recase,) = chance.choices(self._cases, weights=[13, 5, 1, 1])
        source = " ".join(x if _IS_CODE.search(x) else recase(x) for x in source.split(" "))
        if chance.random() < 0.25 and _FULL_STOP.search(source):
            source, target = _FULL_STOP.sub("", source), _FULL_STOP.sub("", target)

        linked = [i for i in ids[0] if self._partners.get(i) in ids[1]]
        is_masked = chance.random() < self._masked_share
        for _ in range(chance.choice([0, 1, 1, 2, 3] if is_masked else [0, 1, 1, 1, 2])):
            sides = []
            if linked and chance.random() < 0.85:
                own = linked.pop(chance.randrange(len(linked)))
                piece, partner = (self._subwords.tokens[i] for i in (own, self._partners[own]))
                sides = [_around(source, recase(piece)), _around(target, partner)]
            if sides and all(sides):
                source, target = self._at_word(sides, chance)
            else:
                source, target = self._at_edge((source, target), chance)
        return masked_pair((source, target), chance) if is_masked else (source, target)

    def _at_word(self, sides: list[list[str]], chance: random.Random) -> list[str]:
        """Returns both sides, with an item by a word that they share, or in its place."""
        forms = ["{item}", "{word}{space}{item}", "{item}{space}{word}", "{word}{space}({item})"]
        (form,) = chance.choices([*forms, "{open}{word}{close}"], weights=[5, 8, 3, 1, 2])
        items, (opening, closing) = self._verbatim.item(chance), self._verbatim.tags(chance)
        texts = []
        for (before, word, after), item in zip(sides, items, strict=True):
            space = " " if _IN_WORD.match(word) else ""
            middle = form.format(word=word, item=item, space=space, open=opening, close=closing)
            texts.append(before + middle + after)
        return texts

    def _at_edge(self, pair: Pair, chance: random.Random) -> list[str]:
        """Returns both sides, with an item before the sentence or after it, or in its place."""
        forms = ["{item} {text}", "{item}: {text}", "{text} {item}", "{words} {item}{stop}"]
        (form,) = chance.choices([*forms, "{item}"], weights=[3, 1, 4, 3, 1])
        texts = []
        for text, item in zip(pair, self._verbatim.item(chance), strict=True):
            words = _FULL_STOP.sub("", text)
            texts.append(form.format(text=text, item=item, words=words, stop=text[len(words) :]))
        return texts


def partners(subwords: Subwords, sources: Sequence[str], targets: Sequence[str]) -> dict[int, int]:
    """Returns, for each subword of letters that has one, the subword that translates it.

    That is the one with the best Dice coefficient: the share of their pairs that the two have in
    common. Pairs in common count one less, so that a single meeting is no evidence.
    """
    is_word_V = np.array([bool(regex.fullmatch(r"▁?[\p{L}\p{M}]+", piece)) for piece in subwords])

    def occurrences(texts: Sequence[str]) -> sparse.csr_array:
        distinct = [list(set(ids)) for ids in subwords.encode(texts)]
        ids, starts = np.concatenate(distinct), np.cumsum([0, *map(len, distinct)])
        shape = len(texts), len(subwords)
        return sparse.csr_array((np.int32(is_word_V[ids]), ids, starts), shape)

    source_NV, target_NV = occurrences(sources), occurrences(targets)
    both_VV = (source_NV.T @ target_NV).tocoo()
    totals = source_NV.sum(axis=0)[both_VV.row] + target_NV.sum(axis=0)[both_VV.col]
    dice = 2 * (both_VV.data - 1) / totals
    good = np.flatnonzero(dice >= _LEAST_DICE)
    ranked = sorted(zip(*(x[good].tolist() for x in (dice, both_VV.row, both_VV.col)), strict=True))
    return {own: partner for _, own, partner in ranked}


def _around(text: str, piece: str) -> list[str]:
    """Returns the text before the word that holds a subword, the word, and the text after it.

    It is empty unless the subword occurs once. Where no spaces are written, it counts as a word.

    >>> _around("Ein T-Shirt, rot", "Shi"), _around("一只狗在跑", "狗")
    (['Ein ', 'T-Shirt', ', rot'], ['一只', '狗', '在跑'])
    """
    spaced, letters = f" {text}", piece.replace(WORD_START, " ")
    if spaced.count(letters) != 1:
        return []
    end = spaced.index(letters) + len(letters) - 1
    start = end - len(letters.lstrip())
    while start > 0 and _IN_WORD.match(text[start - 1]):
        start -= 1
    while end < len(text) and _IN_WORD.match(text[end]):
        end += 1
    return [text[:start], text[start:end], text[end:]]
