"""A trained language model, and its commands."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from adv_core.data.text import as_lines, normalise
from adv_core.devices import hosts
from adv_core.display import say
from adv_core.ensemble import Member, log_mean
from adv_core.errors import UserError
from adv_core.evaluation import Score
from adv_core.state import Params
from adv_core.storage import read_json
from adv_lm.head import Head
from adv_lm.hub import export
from adv_lm.hub.tokenizer_files import Extras
from adv_lm.language import adaptation, chat_evaluation, checks, evaluation
from adv_lm.language.adaptation import Adaptation, hedged
from adv_lm.language.chatting import TEMPLATE_FILE, ChatModel
from adv_lm.language.data import sources
from adv_lm.language.data.chats import as_chat, without_last_answer
from adv_lm.language.data.text import Stream, TextTokenizer, load_tokenizer
from adv_lm.language.model import Features, LanguageModel
from adv_lm.language.sampling import Sampler, continue_texts
from adv_lm.lora import ADAPTERS
from adv_lm.softmax import CONTEXTS, SoftmaxRun, choose_split
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.chat_template import Chat

Records = str | Mapping[str, Any] | Iterable[Any]  # texts, records of a chat, or lists of messages

_CONTEXT_CHATS = 200  # on which `diversity` looks for dominating words
_LONGEST_BATCHED = 250_000  # characters; a tokenizer needs over 100 bytes for each


class LanguageModelRun(Member, SoftmaxRun):
    """A trained language model. A text is a line or a record, without its end."""

    loader_class = sources.TextLoader
    # It is empty unless the command names a column, which then comes before any columns of chats.
    input_defaults: ClassVar = SoftmaxRun.input_defaults | {"data.text_column": ""}
    ensemble_commands = ("evaluate", "score")

    @functools.cached_property
    def vocabulary(self) -> TextTokenizer:
        """The tokens, by id."""
        return load_tokenizer(self.config.data, self.workdir)

    @functools.cached_property
    def model(self) -> LanguageModel:
        """The Flax module."""
        tokenizer = self.vocabulary
        model = LanguageModel.from_config(
            self.config, len(tokenizer), tokenizer.record_start, tokenizer.end_id
        )
        checks.check_stored(model, self.params, self.folder)
        return model

    @property
    def output_bias(self) -> Array:
        """[V] the output bias; zeros for a body that has none."""
        head = Head.of(self.params)
        return jnp.zeros(len(head.embedding)) if head.bias is None else head.bias

    @functools.cached_property
    def has_chats(self) -> bool:
        """Whether the run trained on chats, and so answers a prompt and does not continue it."""
        return (self.workdir / TEMPLATE_FILE).exists()

    @functools.cached_property
    def chat_model(self) -> ChatModel:
        """The model with its chat template."""
        return ChatModel.of(self.model, self.vocabulary, Extras.load(self.workdir), self.workdir)

    def common_ground(self) -> dict[str, Any]:
        template = read_json(self.workdir / TEMPLATE_FILE)
        return super().common_ground() | {"chat template": template}

    def read_inputs(
        self, command: str, paths: Mapping[str, str], data: ConfigDict
    ) -> dict[str, Iterable[Any]]:
        read = sources.read_whole_texts if command == "evaluate" else sources.read_input
        if data.text_column:
            return {keyword: read(Path(name).expanduser(), data) for keyword, name in paths.items()}
        data.text_column = self.config.data.text_column
        inputs: dict[str, Iterable[Any]] = {}
        for keyword, name in paths.items():
            path, needs_answers = Path(name).expanduser(), command != "generate"
            chats = sources.read_input_chats(path, data, self.has_chats, needs_answers)
            inputs[keyword] = chats or read(path, data)
        return inputs

    def targets(self, texts: Records) -> np.ndarray:
        """[N] the ids of the texts' tokens, end to end, each text closed by `<eos>`."""
        return np.concatenate(self._encode(texts))

    def hidden(self, texts: Records) -> np.ndarray:
        """The vector that predicts each of `targets(texts)`: [N, D], or [N, K, D] for a mixture."""
        hidden_NKD = np.concatenate(self._measure(texts, _hidden))
        return hidden_NKD if self.model.experts > 1 else hidden_NKD[:, 0]

    def prior_logits(self, texts: Records) -> np.ndarray:
        """[N, K] the experts' weights for each of `targets(texts)`, before their softmax."""
        return np.concatenate(self._measure(texts, _prior_logits))

    def score(self, texts: Records) -> list[dict[str, Any]]:
        """Each text's `log_prob` in nats, its `tokens` with `<eos>`, and its `unknown` words.

        For a chat, they are those of the assistant's turns, each with the token that ends it.
        """
        texts = _listed(texts)
        if _has_records(texts):
            return self._score_batched(texts, unknowns=[0] * len(texts))
        texts = as_lines(texts)
        short = [text for text in texts if len(text) <= _LONGEST_BATCHED]
        unknowns = [len(self.vocabulary.unknown_words(text)) for text in short]
        batched = iter(self._score_batched(short, unknowns))
        return [
            next(batched) if len(x) <= _LONGEST_BATCHED else self._score_alone(x) for x in texts
        ]

    def _score_batched(self, texts: list[Any], unknowns: list[int]) -> list[dict[str, Any]]:
        measured = [run._measure(texts, evaluation.log_probabilities) for run in self.members]
        log_ps = map(log_mean, zip(*measured, strict=True))
        return [
            {"log_prob": math.fsum(log_p), "tokens": len(log_p), "unknown": unknown}
            for log_p, unknown in zip(log_ps, unknowns, strict=True)
        ]

    def _score_alone(self, text: str) -> dict[str, Any]:
        """Scores a text as `evaluate` reads it, with nothing in memory for each token."""
        stream = sources.encoded_stream(text, self.config.data, self.vocabulary)
        models = [evaluation.StaticModel(run.model, run.params) for run in self.members]
        log_prob = evaluation.log_probability(models, stream)
        return {"log_prob": log_prob, "tokens": len(stream), "unknown": stream.unknown}

    def generate(
        self,
        prompt: str = "",
        length: int = 100,
        temperature: float = 1.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        texts: Records | None = None,
        first_line: int = 1,
    ) -> Any:
        """The prompt and `length` sampled tokens, or fewer if the model ends the text.

        Under a lossless tokenizer the prompt may stop anywhere, in the middle of a word too.
        `<unk>` and control characters are never sampled. `top_k` and `top_p` are those of
        `sampling.Sampler`. A run that trained on chats gives the answer to the prompt, alone.

        With `texts`, which are prompts or records, it returns a dict for each, whose `text` is what
        the model wrote. Each one's sample follows from the seed and its number, from `first_line`.
        """
        if not isinstance(prompt, str) or (prompt and texts is not None):
            raise UserError("Give one text as the prompt, or else many as --input or texts=.")
        seed = self.config.seed if seed is None else seed
        for name, value in {"length": length, "temperature": temperature, "seed": seed}.items():
            if not 0 <= value < math.inf:
                raise UserError(f"{name} must be 0 or more, not {value}.")
        if top_k is not None and top_k < 1:
            raise UserError(f"top_k must be 1 or more, not {top_k}.")
        if not 0 < top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")
        sampler = Sampler(temperature, top_k, top_p)
        if texts is None and not self.has_chats:
            return self._continue([prompt], length, sampler, [np.random.default_rng(seed)])[0]
        prompts = [prompt] if texts is None else _listed(texts)
        randoms = [np.random.default_rng([seed, first_line + n]) for n in range(len(prompts))]
        if self.has_chats or _has_records(prompts):
            chats = list(map(without_last_answer, self._as_chats(prompts, needs_answers=False)))
            extras = Extras.load(self.workdir)
            if self.has_chats or (extras and "chat_template" in extras.tokenizer):
                answers = self.chat_model.answer(self.params, chats, length, sampler, randoms)
                cut = sum(not answer["finished"] for answer in answers)
                if cut:
                    say(
                        f"Warning: --length={length} cut {cut:,} of {len(answers):,} answers short."
                    )
                return answers[0]["text"] if texts is None else answers
            prompts = ["\n".join(turn["content"] for turn in chat) for chat in chats]
        prompts = as_lines(prompts)
        continued = zip(prompts, self._continue(prompts, length, sampler, randoms), strict=True)
        return [{"text": text.removeprefix(start)} for start, text in continued]

    def _continue(
        self, prompts: list[str], length: int, sampler: Sampler, randoms: list[np.random.Generator]
    ) -> list[str]:
        tokenizer = self.vocabulary
        stops = () if tokenizer.end_id is None else (tokenizer.end_id,)
        sampler = dataclasses.replace(sampler, banned=tokenizer.banned, stops=stops)
        prompts = [normalise(prompt).replace("\r\n", "\n") for prompt in prompts]
        for unknown in filter(None, map(tokenizer.unknown_words, prompts)):
            say(f"Not in the vocabulary, so read as <unk>: {' '.join(unknown)}")
        return continue_texts(self.model, self.params, tokenizer, prompts, length, sampler, randoms)

    def evaluate(
        self,
        texts: Records | None = None,
        *,
        split: str | None = None,
        dynamic: bool = False,
        tune: bool = False,
        cache: bool = False,
        generate: bool = False,
    ) -> dict[str, Any]:
        """The perplexity of a split (by default test), or of `texts` read as one stream.

        Under a lossless tokenizer it also gives `bits_per_byte`. Of chats, only answers count.

        Args:
          texts: lines or records to score in place of a split.
          split: "train", "valid" or "test".
          dynamic: adapt a copy of the weights to the text while scoring it.
          tune: first search the settings for that on validation data, and keep them in the run.
          cache: mix in a neural cache, whose settings are tuned on validation data at first use.
            `without_cache` then holds the same pass's score without it.
          generate: also score the greedy answers to the chats' prompts.
        """
        split = choose_split(split, has_input=texts is not None)
        texts = None if texts is None else _listed(texts)
        are_chats = self.has_chats if texts is None else _has_records(texts)
        if (dynamic or tune or cache) and (are_chats or self.has_chats):
            raise UserError("--dynamic, --tune and --cache are for text, not for chats.")
        if generate and not are_chats:
            raise UserError("--generate needs prompts with answers, and this is a text.")
        if texts is None:
            self.check_same_splits()
        if are_chats:
            chats = None if texts is None else self._as_chats(texts)
            return chat_evaluation.evaluate(self, chats, split, generate)
        if texts is None:
            stream = self._split(split)
        else:
            stream = sources.input_stream(as_lines(texts), self.config.data, self.vocabulary)
        return self._evaluate_stream(stream, split, dynamic or tune, tune, cache)

    def _evaluate_stream(
        self, stream: Stream, split: str, dynamic: bool, tune: bool, cache: bool
    ) -> dict[str, Any]:
        one_piece = split in ("test", "input")
        plain_columns = self.config.evaluation["test_columns" if one_piece else "valid_columns"]
        columns = 1 if dynamic or cache else plain_columns
        cap = self.config.max_eval_batches

        def plain_score() -> Score:
            models = [
                evaluation.StaticModel(x.model, x.params, plain_columns) for x in self.members
            ]
            return evaluation.evaluate_together(models, stream, cap)

        def metrics_of(score: Score) -> dict[str, float]:
            batches = evaluation.batches_of(self.model, stream, columns, cap)
            return {
                "perplexity": score.perplexity,
                **evaluation.bits_per_byte(score, stream.sizes, batches),
            }

        window = min(member.model.max_length or 0 for member in self.members)
        if dynamic and len(stream) <= window:
            say(f"Warning: the text fits one window of {window:,} tokens, so nothing is adapted.")
        origin = self.origin()
        extra: dict[str, Any] = {}
        if dynamic or cache:
            members = [member._adaptation for member in self.members]
            if tune:
                for member in members:
                    member.tune_dynamic()
            score, uncached = adaptation.evaluate(members, stream, cap, dynamic, cache)
            if plain_columns > 1 and score.tokens == len(stream):
                # Read in several columns, the plain model may score better than it does in one.
                plain = plain_score()
                score = hedged(plain, score)
                if uncached and dynamic:
                    uncached = hedged(plain, uncached)
            # Each member's settings stand beside its step.
            for entry, member in zip(origin.get("ensemble", [extra]), members, strict=True):
                entry |= member.settings(dynamic, cache)
            if uncached:
                extra["without_cache"] = metrics_of(uncached)
        else:
            score = plain_score()
        return {
            "split": split,
            **origin,
            **metrics_of(score),
            "loss": score.loss,
            "tokens": score.tokens,
            "unknown_share": stream.unknown / len(stream),
            "partial": score.tokens < len(stream),
            **extra,
        }

    def export(self, output: str | os.PathLike[str], format: str = "word2vec") -> dict[str, Any]:
        """Writes vectors for word2vec, the model for `transformers`, or adapters for `peft`."""
        if format == "word2vec":
            return super().export(output)
        if format not in ("transformers", "peft"):
            raise UserError(f"format must be word2vec, transformers or peft, not {format!r}.")
        export.check_exportable(self.config)
        tokenizer, extras = BytePairs.load(self.workdir), Extras.load(self.workdir)
        if self.has_chats:
            extras = self.chat_model.exported(extras)
        if format == "peft":
            export.check_adapters(self.config, extras)
        write = export.write_adapters if format == "peft" else export.write_model
        with self.writing_folder(output) as folder:
            write(folder, self.config, hosts.fetch(self.params), tokenizer, extras)
        adapters = sum(x.size for x in jax.tree.leaves(self.params.get(ADAPTERS)))
        written = adapters if format == "peft" else self.parameters - adapters
        return {"output": str(Path(output).expanduser()), "parameters": written}

    def measure_ids(self, lines: list[np.ndarray], measure: evaluation.Measure) -> list[np.ndarray]:
        """Applies `measure` at every token of lines that are already encoded."""
        start_id = self.vocabulary.start_id
        return evaluation.measure_lines(self.model, self.params, lines, measure, start_id)

    def _contexts(self, texts: Records | None) -> tuple[np.ndarray, np.ndarray]:
        if texts is None and self.has_chats:
            texts = list(itertools.islice(self.dataset.chats("valid"), _CONTEXT_CHATS))
        texts = None if texts is None else _listed(texts)
        if texts and _has_records(texts):
            return np.concatenate(self._measure(texts, _hidden)), self.targets(texts)
        if texts is None:
            ids = self._split("valid")[:CONTEXTS]
        else:
            ids = sources.input_stream(as_lines(texts), self.config.data, self.vocabulary)[:]
        lines = np.split(ids, np.flatnonzero(ids[:-1] == self.vocabulary.eos_id) + 1)
        return np.concatenate(self.measure_ids(lines, _hidden)), ids

    def _as_chats(self, records: list[Any], needs_answers: bool = True) -> list[Chat]:
        return [
            as_chat(record, self.config.data, f"Record {number}", needs_answers)
            for number, record in enumerate(records, start=1)
        ]

    def _measure(self, texts: Records, measure: evaluation.Measure) -> list[np.ndarray]:
        """Applies `measure` at every token of each text, or of each chat's answers."""
        texts = _listed(texts)
        if _has_records(texts):
            return self.chat_model.measure(self.params, self._as_chats(texts), measure)
        return self.measure_ids(self._encode(texts), measure)

    def _encode(self, texts: Records) -> list[np.ndarray]:
        texts = _listed(texts)
        if _has_records(texts):
            encoded = self.chat_model.template.encode(self._as_chats(texts))
            return [chat.ids[chat.is_answer] for chat in encoded]
        return [np.array(ids, np.int32) for ids in self.vocabulary.encode(as_lines(texts))]

    def _read_dataset(self) -> Any:
        return sources.load_text(self.config.data, self._data_dir)

    @functools.cached_property
    def _adaptation(self) -> Adaptation:
        return Adaptation(self)

    def _split(self, name: str) -> Stream:
        return self.dataset.stream(name, self.vocabulary)


def _listed(texts: Records) -> list[Any]:
    return [texts] if isinstance(texts, str | Mapping) else list(texts)


def _has_records(texts: list[Any]) -> bool:
    return not all(isinstance(text, str) for text in texts)


def _hidden(params: Params, features: Features, targets: Array) -> Array:
    return features.hidden


def _prior_logits(params: Params, features: Features, targets: Array) -> Array:
    return features.prior_logits
