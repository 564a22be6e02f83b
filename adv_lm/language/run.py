"""A trained language model, and its commands."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from adv_core.data.folders import listing
from adv_core.data.text import as_lines, normalise
from adv_core.display import say
from adv_core.errors import UserError
from adv_core.evaluation import Score
from adv_core.state import Params
from adv_lm.hub import export
from adv_lm.hub.extras import Extras
from adv_lm.language import checks, inference
from adv_lm.language.adaptation import Adaptation
from adv_lm.language.data import files
from adv_lm.language.data.sources import TextLoader, input_stream, load_text
from adv_lm.language.data.text import Stream
from adv_lm.language.evaluation import batches_of, bits_per_byte, evaluate
from adv_lm.language.model import Features, LanguageModel, output_embedding
from adv_lm.language.registry import BUILT_IN
from adv_lm.language.sampling import Sampler, continue_text, sample
from adv_lm.language.vocabulary import load_tokenizer
from adv_lm.softmax import CONTEXTS, SoftmaxRun, Texts, choose_split
from adv_lm.tokenizers.byte_pairs import CONTROLS, BytePairs
from adv_lm.tokenizers.words import Words, join_words, split_words


class LanguageModelRun(SoftmaxRun):
    """A trained language model. A text is a line or a record, without its end."""

    loader_class = TextLoader

    @functools.cached_property
    def vocabulary(self) -> Words | BytePairs:
        """The tokens, by id."""
        return load_tokenizer(self.config.data, self.workdir)

    @functools.cached_property
    def model(self) -> LanguageModel:
        """The Flax module."""
        model = LanguageModel.from_config(self.config, len(self.vocabulary))
        checks.check_weights_fit(model, self.params, self.folder.name)
        if self.config.model.body not in BUILT_IN:
            manifest = self.folder.manifest()
            if manifest and checks.has_body_changed(manifest):
                say(f"Warning: the body's code has changed since {self.folder.name} was trained.")
        return model

    @property
    def output_embedding(self) -> Array:
        """[V, D] the output vectors, which in a tied model are also the input vectors."""
        return output_embedding(self.params)

    @property
    def output_bias(self) -> Array:
        """[V] the output bias; zeros for a body that has none."""
        return self.params.get("output_bias", jnp.zeros(len(self.output_embedding)))

    def read_input(self, path: str, data: ConfigDict) -> Iterator[str]:
        return files.read_input(Path(path).expanduser(), data)

    def read_inputs(
        self, command: str, paths: Mapping[str, str], data: ConfigDict
    ) -> dict[str, Iterable[Any]]:
        if command != "evaluate":
            return super().read_inputs(command, paths, data)
        return {
            keyword: files.read_whole_texts(Path(path).expanduser(), data)
            for keyword, path in paths.items()
        }

    def targets(self, texts: Texts) -> np.ndarray:
        """[N] the ids of the texts' tokens, end to end, each text closed by `<eos>`."""
        return np.concatenate(self._encode(texts))

    def hidden(self, texts: Texts) -> np.ndarray:
        """The vector that predicts each of `targets(texts)`: [N, D], or [N, K, D] for a mixture."""
        hidden_NKD = np.concatenate(self._measure(texts, _hidden))
        return hidden_NKD if self.model.experts > 1 else hidden_NKD[:, 0]

    def prior_logits(self, texts: Texts) -> np.ndarray:
        """[N, K] the experts' weights for each of `targets(texts)`, before their softmax."""
        return np.concatenate(self._measure(texts, _prior_logits))

    def score(self, texts: Texts) -> list[dict[str, Any]]:
        """Each text's `log_prob` in nats, its `tokens` with `<eos>`, and its `unknown` words."""
        texts = as_lines(texts)
        return [
            {
                "log_prob": math.fsum(log_p),
                "tokens": len(log_p),
                "unknown": len(self._unknown(text)),
            }
            for text, log_p in zip(
                texts, self._measure(texts, inference.log_probabilities), strict=True
            )
        ]

    def generate(
        self,
        prompt: str = "",
        length: int = 100,
        temperature: float = 1.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> str:
        """The prompt and `length` sampled tokens, or fewer if the model ends the text.

        Under a lossless tokenizer the prompt may stop anywhere, in the middle of a word too.
        `<unk>` and control characters are never sampled. `top_k` and `top_p` are those of
        `sampling.Sampler`.
        """
        seed = self.config.seed if seed is None else seed
        for name, value in {"length": length, "temperature": temperature, "seed": seed}.items():
            if not 0 <= value < math.inf:
                raise UserError(f"{name} must be 0 or more, not {value}.")
        if top_k is not None and top_k < 1:
            raise UserError(f"top_k must be 1 or more, not {top_k}.")
        if not 0 < top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")
        tokens, prompt = self.vocabulary, normalise(prompt).replace("\r\n", "\n")
        if unknown := self._unknown(prompt):
            say(f"Not in the vocabulary, so read as <unk>: {' '.join(unknown)}")
        sampler = Sampler(temperature, top_k, top_p, tokens.banned)
        random = np.random.default_rng(seed)
        if isinstance(tokens, BytePairs):
            text = continue_text(self.model, self.params, tokens, prompt, length, sampler, random)
            return prompt + CONTROLS.sub("", text)  # two tokens may have spelled one
        prompt_ids = [tokens.start_id, *tokens.encode_open([prompt])[0]]
        drawn = sample(self.model, self.params, prompt_ids, length, sampler, random)
        ids = list(itertools.takewhile(lambda token: token != tokens.end_id, drawn))
        words = [word for line in prompt.split("\n") for word in split_words(line)][:-1]
        text = join_words([*words, tokens.decode(ids)])
        return text.removesuffix("\n") if len(ids) < length else text

    def evaluate(
        self,
        texts: Texts | None = None,
        *,
        split: str | None = None,
        dynamic: bool = False,
        tune: bool = False,
        cache: bool = False,
    ) -> dict[str, Any]:
        """The perplexity of a split (by default test), or of `texts` read as one stream.

        Under a lossless tokenizer it also gives `bits_per_byte`.

        Args:
          texts: lines or records to score in place of a split.
          split: "train", "valid" or "test".
          dynamic: adapt a copy of the weights to the text while scoring it.
          tune: first search the settings for that on validation data, and keep them in the run.
          cache: mix in a neural cache, whose settings are tuned on validation data at first use.
            `without_cache` then holds the same pass's score without it.
        """
        split, stream = self._choose_stream(texts, split)
        extra: dict[str, Any] = {}
        columns, cap = 1, self.config.max_eval_batches

        def metrics_of(score: Score) -> dict[str, float]:
            batches = batches_of(self.model, stream, columns, cap)
            return {"perplexity": score.perplexity, **bits_per_byte(score, stream, batches)}

        if dynamic and len(stream) <= (window := self.model.max_length or 0):
            say(f"Warning: the text fits one window of {window:,} tokens, so nothing is adapted.")
        if tune:
            self._adaptation.tune_dynamic()
        if dynamic or tune or cache:
            score, uncached, extra = self._adaptation.evaluate(stream, dynamic or tune, cache)
            extra |= {"without_cache": metrics_of(uncached)} if uncached else {}
        else:
            one_piece = split in ("test", "input")
            columns = self.config.evaluation["test_columns" if one_piece else "valid_columns"]
            score = evaluate(self.model, self.params, stream, columns, cap)
        return {
            "split": split,
            "step": self.step,
            **metrics_of(score),
            "loss": score.loss,
            "tokens": score.tokens,
            "unknown_share": stream.unknown / len(stream),
            "partial": score.tokens < len(stream),
            **extra,
        }

    def export(self, output: str | os.PathLike[str], format: str = "word2vec") -> dict[str, Any]:
        """Writes the token vectors for word2vec, or the model as a folder for `transformers`."""
        if format == "word2vec":
            return super().export(output)
        if format != "transformers":
            raise UserError(f"format must be word2vec or transformers, not {format!r}.")
        export.check_exportable(self.config)
        assert isinstance(self.vocabulary, BytePairs)
        extras = Extras.load(self.workdir)
        with self.writing_folder(output) as folder:
            export.write_model(folder, self.config, self.params, self.vocabulary, extras)
        return {"output": str(Path(output).expanduser()), "parameters": self.parameters}

    def measure_ids(self, lines: list[np.ndarray], measure: inference.Measure) -> list[np.ndarray]:
        """Applies `measure` at every token of lines that are already encoded."""
        start_id = self.vocabulary.start_id
        return inference.measure_lines(self.model, self.params, lines, measure, start_id)

    def _contexts(self, texts: Texts | None) -> tuple[np.ndarray, np.ndarray]:
        ids = self._choose_stream(texts, "valid" if texts is None else None)[1][:]
        ids = ids[:CONTEXTS] if texts is None else ids
        lines = np.split(ids, np.flatnonzero(ids[:-1] == self.vocabulary.eos_id) + 1)
        return np.concatenate(self.measure_ids(lines, _hidden)), ids

    def _unknown(self, text: str) -> list[str]:
        words = text.split() if isinstance(self.vocabulary, Words) else []
        return [word for word in words if word not in self.vocabulary]

    def _encode(self, texts: Texts) -> list[np.ndarray]:
        return [np.array(ids, np.int32) for ids in self.vocabulary.encode(as_lines(texts))]

    def _measure(self, texts: Texts, measure: inference.Measure) -> list[np.ndarray]:
        return self.measure_ids(self._encode(texts), measure)

    def _choose_stream(self, texts: Texts | None, split: str | None) -> tuple[str, Stream]:
        split = choose_split(split, has_input=texts is not None)
        if texts is None:
            return split, self._split(split)
        return "input", input_stream(as_lines(texts), self.config.data, self.vocabulary)

    def _files_read(self, inputs: Sequence[Path]) -> Iterator[Path]:
        inside = [file for path in inputs if path.is_dir() for file in listing(path)]
        return super()._files_read([*inputs, *inside])

    def _read_dataset(self) -> Any:
        return load_text(self.config.data, self._data_dir)

    @functools.cached_property
    def _adaptation(self) -> Adaptation:
        return Adaptation(self.model, self.params, self.step, self.config, self.files, self._split)

    def _split(self, name: str) -> Stream:
        return self.dataset.stream(name, self.vocabulary)


def _hidden(params: Params, features: Features, targets: Array) -> Array:
    return features.hidden


def _prior_logits(params: Params, features: Features, targets: Array) -> Array:
    return features.prior_logits
