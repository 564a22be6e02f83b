"""A translator's part of a comparison or a report."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from adv_core.analysis.measures import SPLIT_NAMES, Condition
from adv_core.analysis.page import Section, Table
from adv_core.analysis.reporter import Choice, corpus_name
from adv_lm.softmax import CONTEXT_METRICS, SoftmaxReporter

_SENTENCES_SHOWN = 10
_SIGNATURE = "sacreBLEU's signature (its case, tokeniser or version)"

# The papers' BLEU on tokenised test text, plain and with the adversary, by corpus and target.
BLEU = {
    ("multi30k", "de"): [("tiny", "41.02", "")],
    ("iwslt14", "en"): [("small", "32.47", "33.61"), ("base", "34.43", "35.18")],
    ("wmt14", "de"): [("base", "27.30", "28.43"), ("big", "28.40", "29.52")],
}


class TranslationReporter(SoftmaxReporter):
    """Adds the published BLEU scores, and some translations."""

    headline = ("valid_bleu",)
    higher_is_better = True
    choices: ClassVar = {"bleu": Choice(True), "chrf": Choice(True), "perplexity": Choice(False)}
    phrases: ClassVar = SoftmaxReporter.phrases | {"bleu": "BLEU", "chrf": "chrF"}

    def conditions(self, run: Any) -> Iterator[Condition]:
        """BLEU and chrF need the same sentences and rules, and a loss the same subwords too."""
        yield from super().conditions(run)
        config, results = run.config, run.results
        for split, name in SPLIT_NAMES.items():
            yield Condition.of(f"{split}_*", f"the {name} sentences", run.dataset.read(split))
        cap = config.max_eval_batches if results.get("partial") else None
        for name in ("bleu", "chrf"):
            signature = results.get(f"{name}_signature")
            yield Condition.of(f"*_{name}", _SIGNATURE, [signature])
            yield Condition.of(f"*_{name}", "max_eval_batches", [cap])
        yield Condition.of("*_tokenised_bleu", "evaluation.moses", [config.evaluation.moses])
        batches = config.max_eval_batches and (config.max_eval_batches, config.data.max_length)
        tokens = [*run.vocabulary, config.data.lowercase, batches, *run.dataset.read("valid")]
        for pattern in ("valid_loss", "valid_perplexity", *CONTEXT_METRICS):
            yield Condition.of(pattern, "the validation tokens", tokens)

    def published(self, run: Any) -> Table | None:
        rows = BLEU.get((corpus_name(run), run.config.data.target))
        return Table(["Transformer", "test BLEU", "with the adversary"], rows) if rows else None

    def sections(self, runs: Mapping[str, Any]) -> Iterator[Section]:
        yield from super().sections(runs)
        first = next(iter(runs.values()))
        if not first.has_dataset():
            yield Section("Translations", ["None are shown: the corpus is missing or has changed."])
            return
        pairs = itertools.islice(first.dataset.read("valid"), _SENTENCES_SHOWN)
        sources, references = zip(*pairs, strict=True)
        translations = [run.translate_segments(sources) for run in runs.values()]
        columns = [sources, references, *translations]
        table = Table(["source", "reference", *runs], list(zip(*columns, strict=True)))
        yield Section("The first validation sentences", [table])
