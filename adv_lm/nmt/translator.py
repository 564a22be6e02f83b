"""From lines of text to their translations, in a few compiled shapes."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import regex
from jax import Array

from adv_core.devices import backend, hosts, threads
from adv_core.devices.backend import float32_matmuls
from adv_core.devices.sharding import Layout, any_on_any_device
from adv_core.display import say
from adv_core.state import Batch, Params
from adv_lm.data.rows import Rows
from adv_lm.data.store import Store
from adv_lm.nmt import stand_ins
from adv_lm.nmt.beam_search import BeamSearch, Hypotheses, LengthPenalty
from adv_lm.nmt.data.line_kinds import wordless_kind
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.sentences import join_sentences, split_sentences
from adv_lm.tokenizers.subwords import WORD_START, Subwords, plain_spaces, tidy

_SHORTEST_SHAPE = 16
_EXTRA_LENGTH = 10
_CPU_BATCH = 80  # sentences × beams
_ACCELERATOR_POSITIONS = 40_960  # sentences × beams × source positions, on a device
_FEW = 32  # sentences, which cost less with twice the padding than in a program of their own
_QUEUE = 16  # batches
_WIDE = 256  # from here on, a CPU's step is mostly dense layers of a few rows, and not attention
_CONTINUATION = regex.compile(r"<0x[89AB].>|\p{Mark}")  # a character's later byte, or its accent

Piece = tuple[int, ...]  # the ids that the model translates at once


class Segment(NamedTuple):
    """A sentence, or a line that stays whole. One with no pieces is copied."""

    text: str
    pieces: list[Piece]
    originals: Mapping[str, str] = {}  # of the stand-ins in its pieces


class Translation(NamedTuple):
    """A text, and its log-probability over the length penalty."""

    text: str
    score: float


class _Queue(NamedTuple):
    """The sources of one compiled call, longest first."""

    sources: list[Piece]
    length: int  # with padding
    rows: int  # searched at once, on each device


@dataclasses.dataclass(frozen=True)
class Translator:
    """Translates texts by beam search. Keep one for many calls: it holds the weights on devices.

    Attributes:
      models: the Flax modules, whose probabilities are averaged.
      params: the weights of each.
      subwords: their vocabulary.
      language: the source's.
      max_length: the longest source that they trained on. A longer one is translated in pieces.
      length_ratio: a translation has at most this many subwords for each of its source's, plus 10.
      penalty: on a translation's length.
      has_stand_ins: whether they learned those. A sentence that loses an item then gets a new try.
    """

    models: tuple[Transformer, ...]
    params: tuple[Params, ...]
    subwords: Subwords
    language: str
    max_length: int
    length_ratio: float
    penalty: LengthPenalty
    has_stand_ins: bool = False

    def translate(
        self, texts: Sequence[str], kinds: Set[str], beams: int, results: int, first_line: int = 1
    ) -> list[list[Translation]]:
        """Each text's best translations, best first. An empty text has one, which is empty.

        Args:
          texts: the lines.
          kinds: the `line_kinds` that the model gets as they are. Of the others, several sentences
            are translated one by one, and a text with no word in it is copied.
          beams: the search's width.
          results: the most translations to give for a text.
          first_line: the number that warnings give the first text.
        """
        lines = [self._segments(text, kinds) for text in map(tidy, texts)]
        found = self._search(_pieces(lines), beams, results)
        if self.has_stand_ins:
            lines = [[self._masked_if_lost(one, found) for one in line] for line in lines]
            found |= self._search([x for x in _pieces(lines) if x not in found], beams, results)
        translations = [self._joined(line, found, results) for line in lines]

        is_split = ["sentences" in kinds and len(line) > 1 for line in lines]
        is_cut = [any(len(one.pieces) > 1 for one in line) for line in lines]
        warn_of_lines(
            list(map(operator.or_, is_split, is_cut)),
            f"over {self.max_length} subwords, so translated in pieces",
            first_line,
        )
        warn_of_lines(
            [any(self._is_cut(x, found[x]) for x in _pieces([line])) for line in lines],
            "the translation was stopped at its length limit (decoding.length_ratio)",
            first_line,
        )
        return translations

    def _segments(self, line: str, kinds: Set[str]) -> list[Segment]:
        stays_whole = "sentences" in kinds and len(self._encode(line)) < self.max_length
        segments = []
        for text in [line] if stays_whole else split_sentences(line, self.language):
            kind = wordless_kind(text)
            is_copied = kind and kind not in kinds
            segments.append(Segment(text, [] if is_copied else list(self._cut(self._encode(text)))))
        return segments

    def _masked_if_lost(self, segment: Segment, found: dict[Piece, Hypotheses]) -> Segment:
        """Returns the segment with stand-ins, if its best translation has lost an item."""
        best = self._text(segment, [found[piece].tokens[0] for piece in segment.pieces])
        originals = stand_ins.choose_stand_ins(segment.text, best)
        if not originals:
            return segment
        ids = self._encode(stand_ins.masked(segment.text, originals))
        return Segment(segment.text, list(self._cut(ids)), originals)

    def _text(self, segment: Segment, tokens: list[Array]) -> str:
        """Returns a segment's translation, given the tokens of each of its pieces."""
        if not segment.pieces:
            return segment.text
        text = join_sentences(map(self.subwords.decode, tokens))
        return stand_ins.restored(text, segment.originals) if self.has_stand_ins else text

    def _encode(self, text: str) -> list[int]:
        """Returns a source's ids, without EOS."""
        return self.subwords.encode([plain_spaces(text)])[0][:-1]

    def _cut(self, ids: list[int]) -> Iterator[Piece]:
        """Cuts a sentence that is too long at a semicolon, or else between words or characters."""
        start, names = 0, self.subwords.tokens
        while start < len(ids):
            end = start + self.max_length - 1
            if end < len(ids):
                cuts = range(end, start, -1)
                clauses = (cut for cut in cuts if names[ids[cut - 1]].endswith((";", "<0x3B>")))
                words = (cut for cut in cuts if names[ids[cut]].startswith(WORD_START))
                characters = (cut for cut in cuts if not _CONTINUATION.match(names[ids[cut]]))
                end = next(itertools.chain(clauses, words, characters), end)
            yield (*ids[start:end], self.subwords.eos_id)
            start = end

    @functools.cached_property
    def _on_devices(self) -> tuple[Layout, tuple]:
        """The devices' layout, and the arrays that all batches share."""
        layout = Layout.of(self.params)
        return layout, layout.place((self.params, self.subwords.is_writable, self.penalty))

    def _search(
        self, sources: list[Piece], beams: int, results: int, all_slots: bool = False
    ) -> dict[Piece, Hypotheses]:
        devices = self._on_devices[0].mesh.size
        queues = list(_queues(sources, beams, devices))

        def decode(queue: _Queue) -> tuple[Hypotheses, np.ndarray]:
            return self._search_queue(queue, beams, results, all_slots)

        decoded = threads.side_by_side(decode, queues)
        found: dict[Piece, Hypotheses] = {}
        again: list[Piece] = []
        for queue, (hypotheses, has_overflowed) in zip(queues, decoded, strict=True):
            found.update(zip(queue.sources, map(Hypotheses, *hypotheses), strict=True))
            again += itertools.compress(queue.sources, has_overflowed)
        if again:
            found |= self._search(again, beams, results, all_slots=True)
        return found

    def _search_queue(
        self, queue: _Queue, beams: int, results: int, all_slots: bool
    ) -> tuple[Hypotheses, np.ndarray]:
        """Returns each source's results, and whether they are void for lack of slots."""
        layout, whole = self._on_devices
        steps = int(self._limit(queue.length))
        slots = beams * steps if all_slots else _usual_slots(steps, queue.length, beams)
        # Devices that gather weights from each other must take the same number of steps.
        any_of = any_on_any_device if layout.shard_state else jnp.any
        ids = self.subwords.start_id, self.subwords.eos_id
        search = BeamSearch(queue.rows, beams, results, steps, slots, *ids, any_of)

        size = layout.mesh.size * _QUEUE * queue.rows
        dealt = np.arange(size).reshape(-1, layout.mesh.size).T.ravel()  # to the devices in turn
        batch = jax.tree.map(lambda x: x[dealt], self._padded(queue.sources, size, queue.length))
        found = _decode(self.models, layout, search, whole, layout.shard(Batch(batch)).rows)
        places = np.argsort(dealt)[: len(queue.sources)]
        return jax.tree.map(lambda x: x[places], hosts.fetch(found))

    def _padded(self, sources: list[Piece], size: int, length: int) -> dict[str, Any]:
        rows = np.arange(len(sources))
        source = Rows.of(Store.of(sources), rows, np.ones_like(rows), (size, length))
        lengths_B = source.weights.sum(axis=1)
        limits_B = np.where(lengths_B > 0, self._limit(lengths_B), 0)
        return {"source": source, "limits": limits_B}

    def _limit(self, source_length: Any) -> Any:
        return np.int32(np.ceil(self.length_ratio * source_length)) + _EXTRA_LENGTH

    def _is_cut(self, source: Piece, found: Hypotheses) -> bool:
        length = np.count_nonzero(found.tokens[0] != self.subwords.eos_id) + 1
        return length >= self._limit(len(source))

    def _joined(
        self, line: list[Segment], found: dict[Piece, Hypotheses], results: int
    ) -> list[Translation]:
        """Returns a line's best translations. A score is the mean of its translated pieces'."""
        pieces = dict(enumerate(found[piece] for one in line for piece in one.pieces))
        translations = []
        for ranks in _best_ranks({i: piece.scores for i, piece in pieces.items()}, results):
            tokens = (piece.tokens[ranks.get(i, 0)] for i, piece in pieces.items())
            texts = [self._text(one, [next(tokens) for _ in one.pieces]) for one in line]
            total = sum(float(piece.scores[ranks.get(i, 0)]) for i, piece in pieces.items())
            translations.append(Translation(join_sentences(texts), total / max(1, len(pieces))))
        return translations


def _pieces(lines: list[list[Segment]]) -> list[Piece]:
    return sorted({piece for line in lines for segment in line for piece in segment.pieces})


def _best_ranks(scores: dict[int, Any], results: int) -> list[dict[int, int]]:
    """Returns the choices of one hypothesis for each piece that have the highest total score.

    Each piece's scores are in falling order. A choice holds only the ranks that are not 0.

    >>> _best_ranks({0: [-1, -4], 1: [-2, -3]}, 3)
    [{}, {1: 1}, {0: 1}]
    """
    best: list[tuple[float, dict[int, int]]] = [(0.0, {})]  # each with what it loses to the first
    for piece, scores_R in scores.items():
        others = [
            (loss + scores_R[0] - scores_R[rank], ranks | {piece: rank})
            for loss, ranks in best
            for rank in range(1, np.isfinite(scores_R).sum())
        ]
        best = sorted(best + others, key=lambda choice: choice[0])[:results]
    return [ranks for _, ranks in best]


def _queues(sources: list[Piece], beams: int, devices: int) -> Iterator[_Queue]:
    """Yields queues of like sources. The few long go first, and compile while others decode."""
    by_length: dict[int, list[Piece]] = {}
    for length, group in itertools.groupby(sorted(sources, key=len)[::-1], _padded_length):
        alike = list(group)
        if 2 * length in by_length and len(alike) <= _FEW * devices:
            by_length[2 * length] += alike
        else:
            by_length[length] = alike
    for length, alike in by_length.items():
        budget = _CPU_BATCH if backend.is_cpu() else _ACCELERATOR_POSITIONS // length
        most = max(1, budget // beams)
        rows = 1
        while len(alike) > 2 * rows * devices and rows < most:  # a few lines pay for no full batch
            rows = min(4 * rows, most)
        # Each queue ends with a batch that is partly empty, so a core is given at least two.
        batches = len(alike) / (devices * rows)
        count = max(math.ceil(batches / _QUEUE), min(int(batches / 2), threads.lanes()))
        for first in range(count):
            yield _Queue(alike[first::count], length, rows)


def _usual_slots(steps: int, length: int, beams: int) -> int:
    """Returns a cache's size that holds the beams of nearly every source of this padded length."""
    slots = min(beams * steps, max(steps, 2 * length) + beams * (1 + beams.bit_length()))
    return slots + -slots % 16


def _padded_length(ids: Sequence[int]) -> int:
    return max(_SHORTEST_SHAPE, backend.power_of_two(len(ids)))


def warn_of_lines(applies: Sequence[bool], what: str, first_line: int) -> None:
    """Gives one warning for the lines that it applies to."""
    lines = [str(number) for number, yes in enumerate(applies, first_line) if yes]
    if lines:
        noun = "lines" if len(lines) > 1 else "line"
        more = f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
        say(f"Warning, {noun} {', '.join(lines[:5])}{more}: {what}.")


def _decode(models: tuple[Transformer, ...], *arguments: Any) -> tuple[Hypotheses, Array]:
    is_wide = max(model.spec.width for model in models) >= _WIDE
    return _compiled_search(is_wide)(models, *arguments)


@functools.cache
def _compiled_search(is_wide: bool) -> Any:
    options = backend.small_matmul_options() if is_wide else {}
    return jax.jit(_search_on_devices, static_argnums=(0, 1, 2), compiler_options=options)


def _search_on_devices(
    models: tuple[Transformer, ...], layout: Layout, search: BeamSearch, whole: tuple, rows: dict
) -> tuple[Hypotheses, Array]:
    def on_device(whole: tuple, rows: dict) -> tuple[Hypotheses, Array]:
        params, is_writable_V, penalty = whole
        members: list[Any] = [
            functools.partial(model.apply, {"params": own})
            for model, own in zip(models, params, strict=True)
        ]

        def begin(sentences: Array) -> tuple:
            source = jax.tree.map(lambda x: x[sentences], rows["source"])
            return tuple(member(source, search.slots, method="begin") for member in members)

        def advance(caches: tuple, *newest: Array) -> tuple[Array, tuple]:
            paired = zip(members, caches, strict=True)
            found = [member(cache, *newest, method="advance") for member, cache in paired]
            logits, caches = zip(*found, strict=True)
            return _mean_in_probability(logits), caches

        return search(begin, advance, rows["limits"], is_writable_V, penalty)

    with float32_matmuls():
        return layout.map_rows(on_device)(whole, rows)


def _mean_in_probability(logits: Sequence[Array]) -> Array:
    """Returns logits whose softmax is the mean of the members' softmaxes."""
    if len(logits) == 1:  # the search normalises them, so a lone model is spared that
        return logits[0]
    return functools.reduce(jnp.logaddexp, [jax.nn.log_softmax(x, axis=0) for x in logits])
