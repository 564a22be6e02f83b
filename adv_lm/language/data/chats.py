"""Reading chats: lists of messages, prompts with their answers, and Alpaca's instructions."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.data.columns import Columns
from adv_core.data.records import read_records
from adv_core.data.text import normalise
from adv_core.errors import UserError
from adv_lm.tokenizers.chat_template import ASSISTANT, Chat

KEYS = "data.prompt_column and data.response_column"

_LISTS = ("messages", "conversations")
_PROMPTS, _ANSWERS = ("prompt", "instruction"), ("response", "completion", "output")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool")},
    "human": "user",
    "gpt": ASSISTANT,
}


def chat_columns(data: ConfigDict, needs_answers: bool = True) -> Columns:
    """Returns the columns that a chat may be in. Its optional ones hold them all."""
    prompts = [data.prompt_column] if data.prompt_column else [*_LISTS, *_PROMPTS]
    named_answer = [data.response_column] if data.response_column else []
    required = [(name, *named_answer) if needs_answers else (name,) for name in prompts]
    optional = dict.fromkeys([*prompts, *(named_answer or _ANSWERS), "system", "input"])
    return Columns(required, list(optional), keys=KEYS, advice="", takes_lists=True)


def read_chats(
    files: Iterable[Path], data: ConfigDict, needs_answers: bool = True
) -> Iterator[Chat]:
    """Yields the chat of each record of some tables. One that has no words at all is skipped."""
    columns = chat_columns(data, needs_answers)
    for path in files:
        for values, line in read_records(path, columns, data):
            fields = dict(zip(columns.optional, values[-len(columns.optional) :], strict=True))
            if any(map(_is_given, values)):
                yield as_chat(fields, data, f"{path}, record {line},", needs_answers)


def as_chat(record: Any, data: ConfigDict, where: str, needs_answers: bool = True) -> Chat:
    """Returns a record, a list of messages or a prompt as turns of `role` and `content`.

    Args:
      record: its fields, by name in any case; or the messages; or a prompt's text.
      data: the keys that name columns.
      where: what errors call the record.
      needs_answers: whether it must have a turn of the assistant's.
    """
    if not isinstance(record, Mapping):
        record = {_PROMPTS[0]: record}
    fields = {_folded(name): value for name, value in record.items() if _is_given(value)}

    def turns_in(names: Sequence[str], role: str) -> list[tuple[str, Any]]:
        """The turns of the first of these fields that has any."""
        name = next((name for name in map(_folded, names) if name in fields), None)
        if name is None:
            return []
        if name in _LISTS or isinstance(fields[name], list):
            return _turns(fields[name], where)
        return [(role, fields[name])]

    turns = turns_in([data.prompt_column, *_LISTS, *_PROMPTS], "user")
    if not (turns or needs_answers or fields):  # an empty line keeps its place among the answers
        turns = [("user", "")]
    if not turns:
        raise UserError(f"{where} has no prompt. Give it one, or choose with {KEYS}.")
    if "input" in fields and turns == [("user", fields.get("instruction"))]:  # as Alpaca has them
        turns = [("user", f"{fields['instruction']}\n\n{fields['input']}")]
    if turns[0][0] != "system":
        turns = turns_in(["system"], "system") + turns
    if turns[-1][0] != ASSISTANT:
        turns += turns_in([data.response_column, *_ANSWERS], ASSISTANT)
    if needs_answers and ASSISTANT not in [role for role, _ in turns[1:]]:
        raise UserError(f"{where} has no answer. Give it one, or choose with {KEYS}.")
    return [{"role": role, "content": _text(content, where)} for role, content in turns]


def split_last_answer(chat: Chat) -> tuple[Chat, str]:
    """Returns the turns before the assistant's last, and that one's words.

    >>> split_last_answer([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    ([{'role': 'user', 'content': 'a'}], 'b')
    """
    last = max(index for index, turn in enumerate(chat) if turn["role"] == ASSISTANT)
    return chat[:last], chat[last]["content"]


def without_last_answer(chat: Chat) -> Chat:
    """Returns a chat as a prompt, whether or not it ends with an answer."""
    return chat[:-1] if chat[-1]["role"] == ASSISTANT and len(chat) > 1 else chat


def _is_given(value: Any) -> bool:
    return value is not None and value != [] and bool(str(value).strip())


def _turns(messages: Any, where: str) -> list[tuple[str, Any]]:
    """Each message's role and content, from OpenAI's keys or ShareGPT's."""
    if isinstance(messages, str):
        try:
            messages = json.loads(messages, strict=False)
        except (ValueError, RecursionError):
            messages = None
    is_list = isinstance(messages, Sequence) and all(isinstance(x, Mapping) for x in messages)
    if not (is_list and messages):
        raise UserError(f"{where} has no list of messages, each with a role and a content.")
    turns = []
    for message in messages:
        role = _folded(message.get("role") or message.get("from"))
        if role not in _ROLES:
            raise UserError(f"{where} has the role {role!r}, not one of {', '.join(_ROLES)}.")
        if message.get("tool_calls") or message.get("function_call"):
            raise UserError(f"{where} has tool_calls, which are not supported.")
        turns.append((_ROLES[role], message.get("content", message.get("value"))))
    return turns


def _text(content: Any, where: str) -> str:
    """A turn's words, which may come as a list of parts."""
    if isinstance(content, list) and all(isinstance(x, Mapping) and x.get("text") for x in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str | int | float):
        raise UserError(f"{where} has a turn that is not text.")
    return normalise(str(content).encode(errors="replace").decode()).replace("\r\n", "\n")


def _folded(name: object) -> str:
    return str(name).strip().casefold()
