"""A language model with its chat template: scoring answers, and writing them."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from adv_core.display import say
from adv_core.errors import UserError
from adv_core.evaluation import Score
from adv_core.state import Params
from adv_core.storage import read_json, write_json
from adv_lm import scoring
from adv_lm.hub.tokenizer_files import ROLES, Extras
from adv_lm.language import evaluation
from adv_lm.language.data.chat_batches import ChatBatches, ChatWindows
from adv_lm.language.data.chats import split_last_answer
from adv_lm.language.data.text import TextTokenizer
from adv_lm.language.data.windows import Window
from adv_lm.language.model import LanguageModel
from adv_lm.language.sampling import Sampler, sample
from adv_lm.tokenizers.byte_pairs import BytePairs
from adv_lm.tokenizers.chat_template import PLAIN, Chat, ChatTemplate

Example = dict[str, Any]

TEMPLATE_FILE = "chat_template.json"  # only a run that trained on chats has it
ANSWER_SCORES = ("exact_match", "bleu", "chrf")


@dataclasses.dataclass(frozen=True)
class ChatModel:
    """A model that reads chats. Their ends are the template's, so no token ends a record.

    Attributes:
      model: as it is evaluated.
      template: the model's own, or else the plain one.
      stop_ids: the tokens at which the model's makers stop generating.
    """

    model: LanguageModel
    template: ChatTemplate
    stop_ids: Sequence[int] = ()

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        tokenizer: TextTokenizer,
        extras: Extras | None,
        folder: Path | None,
    ) -> Self:
        """Returns the model with the template that a run folder has saved, or else its own."""
        if not isinstance(tokenizer, BytePairs) or tokenizer.end_id is None:
            raise UserError("Chats need a model that has subwords or bytes, and an end token.")
        extras = extras or Extras({}, [])
        saved = read_json(folder / TEMPLATE_FILE) if folder else None
        template = ChatTemplate(**(saved or _own_template(tokenizer, extras)), tokenizer=tokenizer)
        return cls(model.clone(record_start=None, record_end=None), template, extras.stop_ids)

    def save(self, folder: Path) -> None:
        """Writes the template into a run folder."""
        saved = {"source": self.template.source, "special_tokens": self.template.special_tokens}
        write_json(folder / TEMPLATE_FILE, saved)

    @functools.cached_property
    def stops(self) -> tuple[int, ...]:
        """The tokens that end an answer."""
        ends = self.template.end_of_turn_id(), self.template.tokenizer.eos_id, *self.stop_ids
        return tuple(x for x in dict.fromkeys(ends) if x in self.template.tokenizer.added_ids)

    @property
    def sizes(self) -> np.ndarray:
        """[V] each token's length in bytes. An answer's end counts as a record's does."""
        sizes_V = self.template.tokenizer.sizes.copy()
        sizes_V[list(self.stops)] = 1
        return sizes_V

    def exported(self, extras: Extras | None) -> Extras:
        """Returns the settings under which `transformers` reads and ends chats as this does."""
        extras = extras or Extras({}, [])
        settings = {"chat_template": self.template.source} | extras.tokenizer
        return extras._replace(tokenizer=settings, stop_ids=list(self.stops))

    def describe_long(self, lengths: ArrayLike) -> list[str]:
        """Returns a warning if any of these chats' lengths is more than the model reads at once."""
        lengths, limit = np.asarray(lengths), self.model.max_length
        if not limit or lengths.max(initial=0) <= limit:
            return []
        return [
            f"Warning: {np.sum(lengths > limit):,} of {len(lengths):,} chats have over {limit:,} "
            f"tokens, and the longest has {lengths.max():,}. Their answers are read whole, through "
            "a sliding window, but cannot see all of the prompt. The limit is model.context, or "
            "window.length for a model from scratch."
        ]

    def batches(self, windows: ChatWindows, config: ConfigDict, seed: int = 0) -> ChatBatches:
        """Returns the windows in batches of the config's size."""
        limit, is_packed = self.model.max_length, self.model.body.separates_records
        return ChatBatches(windows, config.batch_size, config.window.length, limit, is_packed, seed)

    def evaluated_batches(self, windows: ChatWindows, config: ConfigDict) -> list[Window]:
        """Returns the batches that an evaluation scores."""
        batches = self.batches(windows, config).windows()
        return list(itertools.islice(batches, config.max_eval_batches))

    def evaluate(self, params: Params, batches: Sequence[Window]) -> tuple[Score, dict[str, float]]:
        """Returns the answers' score, and that in bits for each of their bytes."""
        score = evaluation.evaluate_apart(self.model, params, batches)
        return score, evaluation.bits_per_byte(score, self.sizes, batches)

    def measure(
        self, params: Params, chats: Sequence[Chat], measure: evaluation.Measure
    ) -> list[np.ndarray]:
        """Returns, for each chat, `measure` at its answers' tokens."""
        encoded = self.template.encode(chats)
        for warning in self.describe_long([chat.length for chat in encoded]):
            say(warning)
        lines = [chat.ids[: chat.length + 1] for chat in encoded]
        measured = evaluation.measure_lines(self.model, params, lines, measure)
        return [
            values[chat.is_answer[1 : chat.length + 1]]
            for chat, values in zip(encoded, measured, strict=True)
        ]

    def answer(
        self,
        params: Params,
        prompts: Sequence[Chat],
        length: int,
        sampler: Sampler,
        randoms: Sequence[np.random.Generator],
    ) -> list[dict[str, Any]]:
        """Returns each answer's `text`, and whether it has `finished` within `length` tokens."""
        tokenizer = self.template.tokenizer
        banned = tuple(token for token in tokenizer.banned if token not in self.stops)
        sampler = dataclasses.replace(sampler, banned=banned, stops=self.stops)
        ids = self.template.encode_prompts(prompts)
        for warning in self.describe_long([len(one) for one in ids]):
            say(warning)
        samples = sample(self.model, params, ids, length, sampler, randoms)
        return [{"text": tokenizer.decode(one), "finished": len(one) < length} for one in samples]

    def answer_greedily(self, params: Params, examples: Sequence[Example]) -> list[Example]:
        """Returns the examples of `by_prompt`, each with its likeliest answer."""
        references = [text for example in examples for text in example["references"]]
        # An answer that is twice as long as every reference is lost already.
        length = 2 * max(map(len, self.template.tokenizer.encode_open(references))) + 1
        prompts = [example["prompt"] for example in examples]
        randoms = [np.random.default_rng(0)] * len(prompts)
        answers = self.answer(params, prompts, length, Sampler(temperature=0), randoms)
        return [example | answer for example, answer in zip(examples, answers, strict=True)]


def by_prompt(chats: Iterable[Chat]) -> list[Example]:
    """Returns each distinct `prompt`, with all of its last answers as `references`."""
    examples: dict[str, Example] = {}
    for prompt, reference in map(split_last_answer, chats):
        example = examples.setdefault(repr(prompt), {"prompt": prompt, "references": []})
        example["references"].append(reference)
    return list(examples.values())


def score_answers(answers: Sequence[Example]) -> dict[str, Any]:
    """Returns the `exact_match`, `bleu` and `chrf` of what `answer_greedily` gave."""
    texts = [answer["text"].strip() for answer in answers]
    references = [[text.strip() for text in answer["references"]] for answer in answers]
    matches = sum(text in own for text, own in zip(texts, references, strict=True))
    scores = scoring.score_against_several(texts, references)
    return {"exact_match": matches / len(texts), **scores, "prompts": len(texts)}


def _own_template(tokenizer: BytePairs, extras: Extras) -> dict[str, Any]:
    source = extras.tokenizer.get("chat_template", PLAIN)
    if isinstance(source, list):
        named = {one["name"]: one["template"] for one in source}
        if "default" not in named:
            raise UserError(f"The model has the chat templates {', '.join(named)}, but no default.")
        source = named["default"]
    tokens = {role: extras.tokenizer[role] for role in ROLES if role in extras.tokenizer}
    for role, token in {"bos_token": tokenizer.start_id, "eos_token": tokenizer.end_id}.items():
        tokens[role] = tokenizer.spellings[token or 0].decode()
    return {"source": source, "special_tokens": tokens}
