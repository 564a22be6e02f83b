"""A trained translator, and its commands."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from ml_collections import ConfigDict

from adv_core.data.records import format_of
from adv_core.data.text import as_lines, normalise
from adv_core.ensemble import Member, log_mean
from adv_core.errors import UserError
from adv_core.own_files import EVALUATION, PathLike
from adv_core.run import Run, load_run
from adv_core.storage import digest
from adv_lm.data.rows import Examples
from adv_lm.data.store import Store
from adv_lm.nmt import export, teacher_forcing
from adv_lm.nmt.beam_search import LengthPenalty
from adv_lm.nmt.config import WIDEST_BEAM
from adv_lm.nmt.data import line_kinds
from adv_lm.nmt.data.pairs import Pair, Pairs, aligned
from adv_lm.nmt.data.sources import (
    PairLoader,
    find_files,
    has_plain_spaces,
    load_pairs,
    read_input,
    read_input_pairs,
    read_pairs,
)
from adv_lm.nmt.model import Transformer
from adv_lm.nmt.stand_ins import completed, has_stand_ins, lost_items
from adv_lm.nmt.translator import Translation, Translator, warn_of_lines
from adv_lm.scoring import Scorer
from adv_lm.softmax import CONTEXTS, SoftmaxRun, Texts, choose_split
from adv_lm.tokenizers.subwords import Subwords, plain_spaces, tidy

_SENTENCES_PER_BATCH = 64  # as `max_eval_batches` counts them


class TranslationRun(Member, SoftmaxRun):
    """A trained Transformer. Texts are sentences, in the form that it was trained on."""

    loader_class = PairLoader
    input_defaults: ClassVar = Run.input_defaults | {"data.columns": ""}
    ensemble_commands = ("evaluate", "score", "translate", "translate_segments")

    @functools.cached_property
    def vocabulary(self) -> Subwords:
        """The subwords, by id."""
        return Subwords.load(self.workdir, self.config.data.lowercase)

    @functools.cached_property
    def model(self) -> Transformer:
        """The Flax module."""
        return Transformer.from_config(self.config, self.vocabulary)

    def common_ground(self) -> dict[str, Any]:
        data = self.config.data
        languages = data.source.lower(), data.target.lower()
        own = {"source or target language": languages, "data.lowercase": data.lowercase}
        return own | super().common_ground()

    def read_input(self, path: str, data: ConfigDict) -> Iterator[str]:
        return read_input(Path(path).expanduser(), data)

    def read_inputs(
        self, command: str, paths: Mapping[str, str], data: ConfigDict
    ) -> dict[str, Iterable[Any]]:
        """References come from `--reference`, or else from a table of pairs given as `--input`."""
        if command == "score" and "reference" not in paths:
            path = Path(paths["texts"]).expanduser()
            files = find_files(path, (data.source, data.target))["train"]
            self.inputs += map(str, files)
            return {"texts": read_pairs(files, data)}
        inputs = super().read_inputs(command, paths, data)
        if command in ("evaluate", "score") and paths:
            path = Path(paths.get("reference") or paths["texts"]).expanduser()
            if format_of(path) or data.format not in ("", "lines"):
                pairs = read_input_pairs(path, data)
                if "reference" not in paths:  # it is read once, since it may be a pipe
                    pairs, again = itertools.tee(pairs)
                    inputs["texts"] = (source for source, _ in again)
                inputs["reference"] = (target for _, target in pairs)
        if command == "score":
            return {"texts": aligned(inputs["texts"], inputs["reference"], *paths.values())}
        return inputs

    def targets(self, texts: Texts, reference: Texts | None = None) -> np.ndarray:
        """[N] the ids of the references, or else of the texts' translations, each closed by EOS."""
        return self._encode(texts, reference).sides["target"].values

    def hidden(self, texts: Texts, reference: Texts | None = None) -> np.ndarray:
        """[N, D] the vector that predicts each of `targets(texts, reference)`."""
        encoded = self._encode(texts, reference)
        teacher_forcing.check_lengths(encoded, "the input")
        return teacher_forcing.hidden(self.model, self.params, encoded, self.config.data.max_length)

    def translate(
        self,
        texts: Texts,
        beam: int | None = None,
        n_best: int | None = None,
        *,
        first_line: int = 1,
    ) -> list[Any]:
        """One translation for each text, or with `n_best`, its `translations` and their `scores`.

        Args:
          texts: lines. Several sentences are translated one by one, and a line with no word in it
            is copied, unless the model was trained on such lines.
          beam: 1 is greedy. By default it is the config's, or `n_best` if that is more.
          n_best: how many translations to give, best first.
          first_line: the number that warnings give the first text.
        """
        beam, kinds = self._beam(beam, n_best), self._trained_kinds
        sources = as_lines(texts)
        lines = self._translator.translate(sources, kinds, beam, n_best or 1, first_line)
        if self._translator.has_stand_ins:
            lines = _with_every_item(sources, lines, first_line)
        if n_best is None:
            return [best.text for (best,) in lines]
        return [
            {"translations": [one.text for one in line], "scores": [one.score for one in line]}
            for line in lines
        ]

    def translate_segments(
        self, texts: Texts, beam: int | None = None, *, stand_ins: bool = True
    ) -> list[str]:
        """Returns the translation of each text as it stands, which is what is scored.

        Without `stand_ins`, a text that loses an item gets no second try, as in an export.
        """
        translator = self._translator
        if not stand_ins:
            translator = dataclasses.replace(translator, has_stand_ins=False)
        lines = translator.translate(as_lines(texts), line_kinds.KINDS, self._beam(beam), 1)
        return [best.text for (best,) in lines]

    def evaluate(
        self,
        texts: Texts | None = None,
        *,
        reference: Texts | None = None,
        split: str | None = None,
        beam: int | None = None,
        against: "TranslationRun | str | os.PathLike[str] | None" = None,
    ) -> dict[str, Any]:
        """BLEU and chrF on a split (by default test), or on `texts`. It saves what it scored.

        Args:
          texts: sentences to translate in place of a split.
          reference: their right translations.
          split: "train", "valid" or "test".
          beam: in place of the config's.
          against: another run or its folder, to compare with by the paired bootstrap.
        """
        other = None if against is None else self._other_run(against)
        split, pairs, total = self._choose_pairs(texts, reference, split)
        sources, references = ([tidy(text) for text in side] for side in zip(*pairs, strict=True))
        hypotheses = self.translate_segments(sources, beam)
        data, beam_used = self.config.data, self._beam(beam)
        scorer = Scorer(data.target, data.lowercase, **self.config.evaluation.to_dict())
        metrics = {
            "split": split,
            **self.origin(),
            "beam": beam_used,
            **scorer.score(hypotheses, references),
            "sentences": len(pairs),
            "partial": len(pairs) < total,
            "hypotheses": self._save(f"{split}.beam{beam_used}.txt", hypotheses),
            "references": self._save(f"{split}.references.txt", references),
        }
        if other is not None:
            others = other.translate_segments(sources, beam)
            comparison = scorer.compare(hypotheses, others, references)
            metrics["against"] = {"workdir": other.folder.name, **comparison}
        return metrics

    def score(
        self, texts: Iterable[Any], reference: Texts | None = None, *, first_line: int = 1
    ) -> list[dict[str, Any]]:
        """Each pair's `source` and `target`, with the target's scores in nats.

        `log_prob` is over its `tokens`, which include its end, and `mean_log_prob` is for each.
        `source_share` is 1 − log p(target | source) / log p(target | empty source): the share of
        the target's information that the source gives. An over-long pair has None for all three.

        Args:
          texts: pairs of a source and its translation or, with `reference`, the sources alone.
          reference: their translations.
          first_line: the number that warnings give the first pair.
        """
        pairs = _as_pairs(texts, reference)
        lengths_N2 = self._encode_pairs(pairs).lengths
        is_long = lengths_N2.max(axis=1) > teacher_forcing.LONGEST_SCORED
        limit = f"over {teacher_forcing.LONGEST_SCORED:,} subwords, so not scored"
        warn_of_lines(is_long.tolist(), limit, first_line)
        scored = list(itertools.compress(pairs, ~is_long))
        log_ps = iter(self._log_probabilities(scored))
        unaided = iter(self._log_probabilities([("", target) for _, target in scored]))
        lines = []
        for index, (source, target) in enumerate(pairs):
            tokens = int(lengths_N2[index, 1])
            line: dict[str, Any] = dict.fromkeys(["log_prob", "mean_log_prob", "source_share"])
            if not is_long[index]:
                log_p, without = next(log_ps), next(unaided)
                share = 1 - log_p / without if without else 0.0
                line.update(log_prob=log_p, mean_log_prob=log_p / tokens, source_share=share)
            lines.append(line | {"tokens": tokens, "source": source, "target": target})
        return lines

    def export(self, output: PathLike, format: str = "word2vec") -> dict[str, Any]:
        """Writes the subwords' vectors for word2vec, or the model as a folder for CTranslate2."""
        if format == "word2vec":
            return super().export(output)
        if format != "ctranslate2":
            raise UserError(f"A translator's format is word2vec or ctranslate2, not {format!r}.")
        spec = export.describe(
            self.model, self.params, self.vocabulary, self.config.data.max_length
        )
        with self.writing_folder(output) as folder:
            spec.save(str(folder))
            export.write_subwords(folder, self.vocabulary)
        return {"output": str(Path(output).expanduser()), "parameters": self.parameters}

    def _beam(self, beam: int | None, n_best: int | None = None) -> int:
        """The search's width, from a command's flags, which it checks."""
        for name, value in {"beam": beam, "n_best": n_best}.items():
            if value is not None and not 1 <= value <= WIDEST_BEAM:
                raise UserError(f"{name} must be from 1 to {WIDEST_BEAM}, not {value}.")
        if beam and n_best and n_best > beam:
            raise UserError(f"n_best ({n_best}) cannot be more than beam ({beam}).")
        return beam or max(self.config.decoding.beam, n_best or 1)

    @functools.cached_property
    def _trained_kinds(self) -> frozenset[str]:
        kinds = (line_kinds.load_kinds(run.workdir, run.vocabulary) for run in self.members)
        return frozenset.intersection(*kinds)

    @functools.cached_property
    def _translator(self) -> Translator:
        decoding = self.config.decoding
        return Translator(
            tuple(run.model for run in self.members),
            tuple(run.params for run in self.members),
            self.vocabulary,
            self.config.data.source,
            min(run.config.data.max_length for run in self.members),
            decoding.length_ratio,
            LengthPenalty(decoding.length_offset, decoding.length_power),
            has_stand_ins(self.vocabulary) and all(run.config.data.varied for run in self.members),
        )

    def _contexts(self, texts: Texts | None) -> tuple[np.ndarray, np.ndarray]:
        if texts is None:
            sources, references = zip(*self._choose_pairs(None, None, "valid")[1], strict=True)
            tokens = np.cumsum([len(ids) for ids in self.vocabulary.encode(references)])
            count = int(np.searchsorted(tokens, CONTEXTS)) + 1
            pairs = sources[:count], references[:count]
        else:
            sources = tuple(as_lines(texts))
            pairs = sources, tuple(self.translate_segments(sources))
        return self.hidden(*pairs)[:, None], self.targets(*pairs)

    def _encode(self, texts: Texts, reference: Texts | None) -> Examples:
        sources = as_lines(texts)
        targets = self.translate_segments(sources) if reference is None else as_lines(reference)
        return self._encode_pairs(_paired(sources, targets))

    def _encode_pairs(self, pairs: list[Pair]) -> Examples:
        spaces = plain_spaces if has_plain_spaces(self.config.data) else tidy
        sources = self.vocabulary.encode([plain_spaces(source) for source, _ in pairs])
        targets = self.vocabulary.encode([spaces(target) for _, target in pairs])
        return Examples(source=Store.of(sources), target=Store.of(targets))

    def _log_probabilities(self, pairs: list[Pair]) -> list[float]:
        """Each target's log p, given its source."""
        if not pairs:
            return []
        encoded = self._encode_pairs(pairs)
        log_ps = [
            teacher_forcing.log_probabilities(x.model, x.params, encoded, x.config.data.max_length)
            for x in self.members
        ]
        return np.add.reduceat(log_mean(log_ps), encoded.sides["target"].starts).tolist()

    def _choose_pairs(
        self, texts: Texts | None, reference: Texts | None, split: str | None
    ) -> tuple[str, list[Pair], int]:
        if (texts is None) != (reference is None):
            raise UserError(
                "--input and --reference go together: sentences and their translations. Or give "
                "--input a table of pairs, with a name such as pairs.tsv."
            )
        split = choose_split(split, has_input=texts is not None)
        if texts is not None and reference is not None:
            pairs = _paired(as_lines(texts), as_lines(reference))
            return split, pairs, len(pairs)
        self.check_same_splits()
        corpus, max_batches = self.dataset, self.config.max_eval_batches
        max_pairs = None if max_batches is None else max_batches * _SENTENCES_PER_BATCH
        pairs = list(itertools.islice(corpus.read(split), max_pairs))
        return split, pairs, corpus.counts[split]

    def _other_run(self, against: "TranslationRun | str | os.PathLike[str]") -> "TranslationRun":
        other = against if isinstance(against, Run) else load_run(against)
        if not isinstance(other, TranslationRun):
            raise UserError(f"--against: {other.workdir} holds no translator.")
        ours, theirs = ("{source} to {target}".format(**r.config.data) for r in (self, other))
        if ours != theirs:
            raise UserError(f"--against: {other.workdir} translates {theirs}, not {ours}.")
        return other

    def _read_dataset(self) -> Pairs:
        return load_pairs(self.config.data, self._data_dir)

    def _save(self, name: str, lines: list[str]) -> str | None:
        """Saves lines in the run folder. Returns their path, or None if that failed."""
        if self.others:
            name = f"ensemble-{digest([], self.origin())[:8]}.{name}"
        name, text = f"{EVALUATION}/{name}", "".join(f"{line}\n" for line in lines)
        return f"{self.folder.name}/{name}" if self.keep(name, text.encode()) else None


def _with_every_item(
    sources: Sequence[str], lines: list[list[Translation]], first_line: int
) -> list[list[Translation]]:
    """Returns each source's translations with the items that they dropped, and warns of those."""
    paired = list(zip(map(tidy, sources), lines, strict=True))
    warn_of_lines(
        [bool(lost_items(source, line[0].text)) for source, line in paired],
        "the model lost or repeated a number, placeholder, address or emoji, so check its place",
        first_line,
    )
    return [
        [one._replace(text=completed(source, one.text)) for one in line] for source, line in paired
    ]


def _as_pairs(texts: Iterable[Any], reference: Texts | None) -> list[Pair]:
    if reference is not None:
        texts = itertools.zip_longest(as_lines(texts), as_lines(reference))
    pairs = []
    for number, pair in enumerate(texts, start=1):
        match pair:
            case (str(source), str(target)):
                pairs.append((normalise(source), normalise(target)))
            case _:
                raise UserError(f"Pair {number} is not two texts: a source and its translation.")
    return pairs


def _paired(sources: list[str], targets: list[str]) -> list[Pair]:
    pairs = list(aligned(sources, targets, "The input", "the reference"))
    if not pairs:
        raise UserError("The input has no sentences.")
    return pairs
