"""Reading chats: lists of messages, prompts with their answers, and Alpaca's instructions."""

import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from adv_core.data import shards
from adv_core.data.columns import Columns, fold
from adv_core.data.records import is_plain_text, read_records
from adv_core.data.text import WHOLE, as_text
from adv_core.errors import UserError
from adv_lm.tokenizers.chat_template import ASSISTANT, Chat

KEYS = "data.prompt_column and data.response_column"

_LISTS = ("messages", "conversations")
_PROMPTS, _ANSWERS = ("prompt", "instruction"), ("response", "completion", "output")
_INPUTS, _SYSTEMS = ("input", "context"), ("system", "system_prompt")
_REFUSED = ("history", "tools")  # leaving them out would change what an answer means
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool")},
    "human": "user",
    "gpt": ASSISTANT,
}
# Messages in a cell, as JSON. Any other list of objects is text, such as an answer in JSON.
_JSON_MESSAGES = re.compile(
    r'\s*\[\s*\{(?=.*"(role|from)"\s*:)(?=.*"(content|value)"\s*:).*\}\s*\]\s*$', re.DOTALL
)


def chat_columns(data: ConfigDict, needs_answers: bool = True) -> Columns:
    """Returns the columns that a chat may be in. Its optional ones hold them all."""
    prompts = [data.prompt_column] if data.prompt_column else [*_LISTS, *_PROMPTS]
    named_answer = [data.response_column] if data.response_column else []
    required = [(name, *named_answer) if needs_answers else (name,) for name in prompts]
    optional = dict.fromkeys(
        [*_INPUTS, *_SYSTEMS, *prompts, *(named_answer or _ANSWERS), *_REFUSED]
    )
    hint = "Only a prompt, its answer, an input and a system prompt are."
    return Columns(required, list(optional), keys=KEYS, advice="", hint=hint, takes_lists=True)


def read_chats(
    files: Iterable[Path], data: ConfigDict, needs_answers: bool = True
) -> Iterator[Chat]:
    """Yields the chat of each record of some tables."""
    return _read([(file, WHOLE) for file in files], data, needs_answers, skips_blanks=False)


def in_shards(files: Sequence[Path], data: ConfigDict) -> shards.Sharded[Chat]:
    """Returns a corpus's chats: those of the records that have any words."""
    read = functools.partial(_read, data=data, needs_answers=True, skips_blanks=True)
    return shards.Sharded(shards.file_shards(files, chat_columns(data), data), read)


def _read(
    spans: shards.Spans, data: ConfigDict, needs_answers: bool, skips_blanks: bool
) -> Iterator[Chat]:
    columns = chat_columns(data, needs_answers)
    for path, span in spans:
        is_plain = is_plain_text(path, columns, data)
        for values, line in read_records(path, columns, data, span):
            if is_plain:  # unless the reader has found a table under that name
                raise UserError(f"{path} is plain text, so it has no columns. Give data.format.")
            fields = dict(zip(columns.optional, values[-len(columns.optional) :], strict=True))
            if any(map(_is_given, values)) or not skips_blanks:
                yield as_chat(fields, data, f"{path}, record {line},", needs_answers)


def as_chat(record: Any, data: ConfigDict, where: str, needs_answers: bool = True) -> Chat:
    """Returns a record, a list of messages or a prompt as turns of `role` and `content`.

    Args:
      record: its fields, by name in any case; or the messages; or a prompt's text.
      data: the keys that name columns.
      where: what errors call the record.
      needs_answers: whether it must have a turn of the assistant's.
    """
    if isinstance(record, Mapping):
        fields = {fold(name): value for name, value in record.items() if _is_given(value)}
        chat, is_blank = _from_fields(fields, data, where), not fields
    else:
        is_blank = not _is_given(record)
        chat = [] if is_blank else _as_turns(record, "user", where)
    if is_blank and not needs_answers:  # an empty line keeps its place among the answers
        return [{"role": "user", "content": ""}]
    if not chat:
        raise UserError(f"{where} has no prompt. Give it one, or choose with {KEYS}.")
    answers = [turn["content"] for turn in chat[1:] if turn["role"] == ASSISTANT]
    if needs_answers and not (answers and all(map(_is_given, answers))):
        raise UserError(f"{where} has no answer. Give it one, or choose with {KEYS}.")
    return chat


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


def _from_fields(fields: Mapping[str, Any], data: ConfigDict, where: str) -> Chat:
    """The turns in a record's filled fields; none if it has no prompt."""
    for name in _REFUSED:
        if fields.get(name, "[]") != "[]":
            raise UserError(f"{where} has {name}, which is not read. Give whole chats as messages.")

    def turns_in(names: Sequence[str], role: str) -> Chat:
        """The turns of the first of these fields that is filled."""
        name = next((name for name in map(fold, names) if name in fields), None)
        if name is None:
            return []
        if name in _LISTS:
            return _turns(fields[name], where)
        return _as_turns(fields[name], role, where)

    chat = turns_in([data.prompt_column, *_LISTS, *_PROMPTS], "user")
    if not chat:
        return []
    if data.response_column and fold(data.response_column) in fields:
        chat = without_last_answer(chat)
    if chat[-1]["role"] != ASSISTANT:
        taken = {fold(data.prompt_column), fold(data.response_column)}
        for given in turns_in([name for name in _INPUTS if name not in taken], "user"):
            chat[-1]["content"] += f"\n\n{given['content']}"
        answer = turns_in([data.response_column, *_ANSWERS], ASSISTANT)
        is_whole_chat = len(answer) > 1 and chat[-1] in answer
        chat = answer if is_whole_chat else chat + answer
    if chat[0]["role"] != "system":
        chat = turns_in(_SYSTEMS, "system") + chat
    return chat


def _as_turns(value: Any, role: str, where: str) -> Chat:
    """The turns of a list of messages, or else the value as one turn of this role."""
    if isinstance(value, list) or _JSON_MESSAGES.match(str(value)):
        return _turns(value, where)
    return [{"role": role, "content": _text(value, where)}]


def _is_given(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # as pandas has an empty cell
    return value is not None and not is_nan and value != [] and bool(str(value).strip())


def _turns(messages: Any, where: str) -> Chat:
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
        role = fold(message.get("role") or message.get("from"))
        if role not in _ROLES:
            raise UserError(f"{where} has the role {role!r}, not one of {', '.join(_ROLES)}.")
        if message.get("tool_calls") or message.get("function_call"):
            raise UserError(f"{where} has tool_calls, which are not supported.")
        if message.get("weight") not in (None, 1):
            raise UserError(f"{where} gives a turn a weight, and every answer counts alike here.")
        content = message.get("content", message.get("value"))
        turns.append({"role": _ROLES[role], "content": _text(content, where)})
    return turns


def _text(content: Any, where: str) -> str:
    """A turn's words, which may come as a list of parts."""
    if isinstance(content, list) and all(isinstance(x, Mapping) and x.get("text") for x in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str | int | float):
        raise UserError(f"{where} has a turn that is not text.")
    return as_text(content).replace("\r\n", "\n")
