"""Chat templates: from a chat to the tokens that a model reads, and which of them are answers."""

import bisect
import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2.sandbox
import numpy as np

from adv_core.errors import UserError
from adv_lm.tokenizers.byte_pairs import BytePairs

Chat = list[dict[str, str]]  # each turn's `role` and `content`

ASSISTANT = "assistant"

# For a model that has none. `bos_token` is what the model reads any text after.
PLAIN = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)

_TODAY = datetime.date(2024, 7, 26)  # fixed, so that a run resumes on the same tokens
_STAND_IN = "\U0010fffd"  # a character for private use, which no answer starts or ends with
_GENERATION_TAG = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")


class EncodedChat(NamedTuple):
    """A chat's tokens."""

    ids: np.ndarray
    is_answer: np.ndarray  # True for the assistant's words, and the token that ends its turn

    @property
    def length(self) -> int:
        """How many tokens a model reads, to predict the last of the answers'."""
        return int(np.flatnonzero(self.is_answer)[-1])


class ChatTemplate:
    """A Jinja template as `transformers` renders it, with its model's tokenizer.

    Args:
      source: the template. It comes with a model, so it runs in Jinja's sandbox.
      special_tokens: the texts of `bos_token` and the like, which it may use.
      tokenizer: the model's.
    """

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], tokenizer: BytePairs
    ) -> None:
        self.source, self.special_tokens, self.tokenizer = source, dict(special_tokens), tokenizer
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _raise, "strftime_now": _TODAY.strftime, **special_tokens}
        # A `generation` block only marks the answers, which `encode` finds in any template.
        plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        try:
            self._template = environment.from_string(plain, names)
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template cannot be read: {error}") from None

    def __reduce__(self) -> Any:
        return type(self), (self.source, self.special_tokens, self.tokenizer)  # Jinja's is code

    def render(self, chat: Chat, is_prompt: bool = False) -> str:
        """Returns a chat's text. That of a prompt goes on to where the assistant's words begin."""
        try:
            return self._template.render(
                messages=chat,
                add_generation_prompt=is_prompt,
                enable_thinking=False,  # so that a prompt ends as it does before a plain answer
                tools=None,
                documents=None,
            )
        except Exception as error:  # the template is its author's code
            start = chat[0]["content"][:40]
            raise UserError(f"The chat template refuses the chat {start!r}: {error}") from None

    def encode(self, chats: Sequence[Chat]) -> list[EncodedChat]:
        """Returns each whole chat's tokens."""
        texts = [self.render(chat) for chat in chats]
        encoded = []
        for chat, text, (ids, ends) in zip(
            chats, texts, self.tokenizer.encode_with_ends(texts), strict=True
        ):
            is_answer = np.zeros(len(ids), bool)
            for index, turn in enumerate(chat):
                if turn["role"] == ASSISTANT:
                    start, end = self._find_turn(chat, index, text)
                    first, after = bisect.bisect_right(ends, start), bisect.bisect_right(ends, end)
                    is_answer[max(1, first) : self._end_of_turn(ids, after) + 1] = True
            encoded.append(EncodedChat(np.array(ids, np.int32), is_answer))
        return encoded

    def encode_prompts(self, prompts: Sequence[Chat]) -> list[list[int]]:
        """Returns the tokens after which the assistant answers each of these."""
        return self.tokenizer.encode_open([self.render(chat, is_prompt=True) for chat in prompts])

    def end_of_turn_id(self) -> int:
        """Returns the token that ends an answer."""
        chat = [{"role": "user", "content": "a"}, {"role": ASSISTANT, "content": "b"}]
        ((ids, is_answer),) = self.encode([chat])
        return int(ids[is_answer][-1])

    def _find_turn(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        """Where a turn's words start and end in the text: the part that changes with them.

        Rendering the turns before it would not do, since templates move and rewrite earlier turns.
        """
        other = self.render(
            [*chat[:index], chat[index] | {"content": _STAND_IN}, *chat[index + 1 :]]
        )
        if other == text:
            raise UserError("The model's chat template leaves out one of the assistant's turns.")
        before, _, after = other.partition(_STAND_IN)
        start = _common_length(before, text)
        end = len(text) - _common_length(after[::-1], text[start:][::-1])
        return len(text[:start].rstrip(" ")), end  # the model writes the space before them

    def _end_of_turn(self, ids: Sequence[int], start: int) -> int:
        for position in range(start, len(ids)):
            if ids[position] in self.tokenizer.added_ids:
                return position
            if position > start and self.tokenizer.spellings[ids[position]].strip():
                break
        raise UserError("The model's chat template has no token that ends the assistant's turn.")


def _common_length(one: str, other: str) -> int:
    """The length of the start that two texts share."""
    return bisect.bisect(range(len(one)), False, key=lambda n: not other.startswith(one[: n + 1]))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
