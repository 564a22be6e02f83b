"""Reading a tokenizer from the several files over which `transformers` spreads it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken

from adv_core.storage import read_json, write_json
from adv_lm.tokenizers import byte_pairs
from adv_lm.tokenizers.base import END_OF_TEXT

SETTINGS = "tokenizer_config.json"
OLD_DEFINITION = ("vocab.json", "merges.txt")  # GPT-2's own files, which many models have instead
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
OTHER_SPECIAL = "additional_special_tokens"

_ADDED, _ROLES_FILE = "added_tokens.json", "special_tokens_map.json"
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
SIDE_FILES = (SETTINGS, _ADDED, _ROLES_FILE, _TEMPLATE, _NAMED_TEMPLATES)

_COPIED = ("chat_template", "padding_side", "truncation_side")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRAS = "pretrained_extras.json"
_SPECIAL = re.compile(r"<\|.+\|>|</?s>|<(bos|eos|pad|unk|mask)>|\[(BOS|EOS|CLS|SEP|PAD|UNK|MASK)\]")


class Extras(NamedTuple):
    """Settings that pass from an imported model, through run folders, to an exported one.

    Attributes:
      tokenizer: keys of `tokenizer_config.json`, such as the pad token and the chat template.
      stop_ids: the tokens at which `transformers` stops generating.
      model: keys of `config.json` that a run's own config does not hold.
      base: the model's name or folder, as long as the run's frozen weights are that model's.
    """

    tokenizer: dict[str, Any]
    stop_ids: list[int]
    model: dict[str, Any] | None = None
    base: str = ""

    @classmethod
    def load(cls, folder: Path) -> "Extras | None":
        """Returns those that a run folder keeps, if any."""
        kept = read_json(folder / _EXTRAS)
        return cls(**kept) if kept else None

    def save(self, folder: Path) -> None:
        """Writes them into a run folder."""
        write_json(folder / _EXTRAS, self._asdict())


def read_tokenizer(folder: Path, model: dict[str, Any]) -> byte_pairs.BytePairs:
    """Returns a folder's tokenizer, with a token for every row of the embedding.

    Args:
      folder: has `tokenizer.json`, or else the files of `OLD_DEFINITION`.
      model: its `config.json`.
    """
    if (folder / byte_pairs.FILE).exists():
        backend = tokenizers.Tokenizer.from_file(str(folder / byte_pairs.FILE))
    else:
        old = tokenizers.ByteLevelBPETokenizer(*(str(folder / file) for file in OLD_DEFINITION))
        backend = tokenizers.Tokenizer.from_str(old.to_str())
    rows, settings = model["vocab_size"], read_settings(folder)
    named = [settings[role] for role in ROLES if role in settings] + settings[OTHER_SPECIAL]
    tokens = _added_tokens(folder, backend)
    # `vocab.json` cannot mark its special tokens, so they are known by their look.
    unmarked = sorted(filter(_SPECIAL.fullmatch, backend.get_vocab().keys() - tokens.keys()))
    for text in named + unmarked:
        tokens.setdefault(text, AddedToken(text, normalized=False)).special = True
    for text, token in tokens.items():
        # A pad token is often added without a row, and the model runs as long as it is not used.
        if backend.token_to_id(text) is not None or backend.get_vocab_size() < rows:
            backend.add_tokens([token])
    end = _token_id(backend, settings.get("eos_token"), model.get("eos_token_id"))
    start = _token_id(backend, settings.get("bos_token"), model.get("bos_token_id"))
    unused = range(backend.get_vocab_size(), rows)  # an embedding may be padded for speed
    backend.add_special_tokens([f"<|unused{index}|>" for index in unused])
    return byte_pairs.BytePairs(backend, end if start is None else start, end)


def read_settings(folder: Path) -> dict[str, Any]:
    """Returns the tokens' roles and the chat template, in a form that versions 4 and 5 read."""
    found = read_json(folder / SETTINGS) or {}
    if "added_tokens_decoder" not in found:  # which replaced the two older files
        found |= read_json(folder / _ROLES_FILE) or {}
    settings = {key: found[key] for key in _COPIED if found.get(key)}
    settings |= {role: _text(found[role]) for role in ROLES if found.get(role)}
    extra = found.get("extra_special_tokens") or []
    if isinstance(extra, dict):
        extra = extra.values()
    settings[OTHER_SPECIAL] = [_text(x) for x in (*(found.get(OTHER_SPECIAL) or ()), *extra)]
    if (folder / _TEMPLATE).exists():
        settings["chat_template"] = (folder / _TEMPLATE).read_text("utf-8")
    named = {path.stem: path.read_text("utf-8") for path in sorted(folder.glob(_NAMED_TEMPLATES))}
    if named:
        if (folder / _TEMPLATE).exists():
            named["default"] = settings["chat_template"]
        settings["chat_template"] = [{"name": name, "template": x} for name, x in named.items()]
    return settings


def _added_tokens(folder: Path, backend: tokenizers.Tokenizer) -> dict[str, AddedToken]:
    """Returns the tokens that any file adds, by their text and in the order of their ids."""
    by_id = backend.get_added_tokens_decoder()
    listed = (read_json(folder / SETTINGS) or {}).get("added_tokens_decoder")
    if listed is None:
        for text, index in (read_json(folder / _ADDED) or {}).items():
            by_id.setdefault(index, AddedToken(text))
    else:
        for index, token in listed.items():
            flags = {flag: token[flag] for flag in _FLAGS if flag in token}
            by_id[int(index)] = AddedToken(token["content"], **flags)
    return {by_id[index].content: by_id[index] for index in sorted(by_id)}


def _token_id(backend: tokenizers.Tokenizer, text: str | None, configured: Any) -> int | None:
    """Returns the id of the token that the tokenizer names, else the config's, else GPT-2's own.

    Many a `config.json` still has GPT-2's ids for another vocabulary, so only added tokens count.
    """
    added = backend.get_added_tokens_decoder()
    ids = [backend.token_to_id(text or ""), *as_ids(configured), backend.token_to_id(END_OF_TEXT)]
    return next((index for index in ids if index in added), None)


def as_ids(setting: int | list[int] | None) -> list[int]:
    """Returns a setting such as `eos_token_id`, which may hold any number of ids, as a list."""
    return [setting] if isinstance(setting, int) else list(setting or ())


def _text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
