"""A language model's part of a comparison or a report."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from adv_core.analysis.measures import SPLIT_NAMES, Condition
from adv_core.analysis.page import Section, Table
from adv_core.analysis.reporter import Choice, corpus_name
from adv_lm.language.chatting import ANSWER_SCORES, by_prompt
from adv_lm.language.evaluation import batches_of, log_probabilities
from adv_lm.softmax import CONTEXT_METRICS, SoftmaxReporter

_FREQUENCY_BANDS = {"top_100": (0, 100), "next_900": (100, 1000), "rest": (1000, math.inf)}
_PROMPTS_SHOWN, _CHATS_READ = 5, 100

# The papers' perplexities: validation / test, plain and with dynamic evaluation.
PERPLEXITIES = {
    "ptb": [
        ("AWD-LSTM", "60.0 / 57.3", "51.60 / 51.10"),
        ("AWD-LSTM, adversarial", "", "49.31 / 48.72"),
        ("MoS", "56.54 / 54.44", "48.33 / 47.69"),
        ("MoS, adversarial", "55.08 / 52.97", "47.15 / 46.52"),
    ],
    "wikitext2": [
        ("AWD-LSTM", "68.6 / 65.8", "46.40 / 44.30"),
        ("AWD-LSTM, adversarial", "", "42.48 / 40.71"),
        ("MoS", "63.88 / 61.45", "42.41 / 40.68"),
        ("MoS, adversarial", "", "40.27 / 38.65"),
    ],
}


class LanguageModelReporter(SoftmaxReporter):
    """Adds perplexity by word frequency, the published perplexities, and samples."""

    headline = ("valid_bits_per_byte", "valid_perplexity")
    choices: ClassVar = {
        "bits_per_byte": Choice(False, exists_for=lambda config: config.data.tokenizer != "words"),
        "perplexity": Choice(higher_is_better=False),
        **dict.fromkeys(ANSWER_SCORES, Choice(True, {"evaluation.generate": True})),
    }
    phrases: ClassVar = SoftmaxReporter.phrases | {
        "bleu": "BLEU",
        "chrf": "chrF",
        "vocab_size": "size of the vocabulary",
        "unknown_share": "share of unknown words",
        "dynamic_cache": "dynamic and cache",
        "_by_frequency.top_100": ", 100 commonest tokens",
        "_by_frequency.next_900": ", next 900",
        "_by_frequency.rest": ", rarer ones",
    }
    training_loss = "cross_entropy"

    def metrics(self, run: Any) -> dict[str, float]:
        metrics = super().metrics(run) | {"vocab_size": float(len(run.vocabulary))}
        if run.has_chats:
            return metrics
        columns = run.config.evaluation.valid_columns
        ids_N = _scored_ids(run, "valid", columns)
        pieces = np.array_split(ids_N, min(columns, len(ids_N)))
        log_p_N = np.concatenate(run.measure_ids(pieces, log_probabilities))
        for key, is_in_N in _frequency_bands(run, ids_N).items():
            metrics[key] = float(np.exp(-np.mean(log_p_N[is_in_N], dtype=float)))
        return metrics

    def conditions(self, run: Any) -> Iterator[Condition]:
        """Bits per byte need one text, and a perplexity one sequence of tokens, `<unk>` and all."""
        yield from super().conditions(run)
        if run.has_chats:
            yield from _chat_conditions(run)
            return
        config, tokens_V = run.config, np.array(list(run.vocabulary), object)
        for split, name in SPLIT_NAMES.items():
            columns = {f"{split}_": config.evaluation[f"{split}_columns"]}
            columns |= {f"{split}_{x}*": 1 for x in ("dynamic", "cache") if config[x].enabled}
            for prefix, count in columns.items():
                ids_N = _scored_ids(run, split, count)
                yield Condition.of(f"{prefix}perplexity", f"the {name} tokens", tokens_V[ids_N])
                if run.vocabulary.is_lossless:
                    text = _spelled(run.vocabulary, ids_N)
                    yield Condition.of(f"{prefix}bits_per_byte", f"the {name} text", [text])
        ids_N = _scored_ids(run, "valid", config.evaluation.valid_columns)
        for pattern in ("valid_loss", *CONTEXT_METRICS):
            yield Condition.of(pattern, "the validation tokens", tokens_V[ids_N])
        for key, is_in_N in _frequency_bands(run, ids_N).items():
            yield Condition.of(key, "the validation tokens", np.where(is_in_N, tokens_V[ids_N], ""))

    def published(self, run: Any) -> Table | None:
        rows = PERPLEXITIES.get(corpus_name(run))
        if not rows or run.vocabulary.is_lossless:  # the papers' perplexities are of words
            return None
        return Table(["model", "validation / test", "with dynamic evaluation"], rows)

    def sections(self, runs: Mapping[str, Any]) -> Iterator[Section]:
        yield from super().sections(runs)
        first = next(iter(runs.values()))
        if first.has_chats and first.has_dataset():
            examples = by_prompt(itertools.islice(first.dataset.chats("valid"), _CHATS_READ))
            prompts = [example["prompt"] for example in examples[:_PROMPTS_SHOWN]]
            columns = [[prompt[-1]["content"] for prompt in prompts]]
            for run in runs.values():
                answers = run.generate(texts=prompts, length=80, temperature=0)
                columns.append([answer["text"] for answer in answers])
            rows = list(zip(*columns, strict=True))
            yield Section("The first validation prompts", [Table(["prompt", *runs], rows)])
        else:
            samples = [[label, run.generate(length=80)] for label, run in runs.items()]
            yield Section("Samples", [Table(["run", "text"], samples)])


def _chat_conditions(run: Any) -> Iterator[Condition]:
    """Every score needs the same chats, and a perplexity the same tokens of their answers too."""
    config, tokens_V = run.config, np.array(list(run.vocabulary), object)
    for split, name in SPLIT_NAMES.items():
        windows = run.dataset.windows(split, run.chat_model.template, run.model.max_length)
        yield Condition.of(f"{split}_*", f"the {name} chats", run.dataset.chats(split))
        for pattern in (f"{split}_loss", f"{split}_perplexity"):
            yield Condition.of(pattern, f"the {name} tokens", tokens_V[windows.answer_ids])
    for pattern in CONTEXT_METRICS:
        yield Condition.of(pattern, "the validation chats", run.dataset.chats("valid"))
    part = config.max_eval_batches, config.batch_size, config.window.length, list(tokens_V)
    for split in SPLIT_NAMES:
        cap = part if run.results.get("partial") else ()
        yield Condition.of(f"{split}_*", "the part that max_eval_batches leaves", cap)


def _scored_ids(run: Any, split: str, columns: int) -> np.ndarray:
    """[N] the tokens that a split's score is of, in the text's order."""
    stream = run.dataset.stream(split, run.vocabulary)
    batches = list(batches_of(run.model, stream, columns, run.config.max_eval_batches))
    targets_BT = np.hstack([batch["targets"] for batch in batches])
    weights_BT = np.hstack([batch["weights"] for batch in batches])
    return targets_BT[weights_BT > 0]


def _spelled(tokenizer: Any, ids_N: np.ndarray) -> str:
    """A character for each byte that the tokens spell, and one that is no byte for an end token."""
    spellings_V = np.array([x.decode("latin-1") for x in tokenizer.spellings], object)
    if tokenizer.end_id is not None:
        spellings_V[tokenizer.end_id] = chr(256)
    return "".join(spellings_V[ids_N])


def _frequency_bands(run: Any, ids_N: np.ndarray) -> dict[str, np.ndarray]:
    """[N] masks of the tokens in each band that has any, under the key of its perplexity."""
    ranks_N = run.dataset.frequency_ranks(run.vocabulary)[ids_N]
    bands = {
        f"valid_perplexity_by_frequency.{name}": (first <= ranks_N) & (ranks_N < end)
        for name, (first, end) in _FREQUENCY_BANDS.items()
    }
    return {key: is_in_N for key, is_in_N in bands.items() if is_in_N.any()}
