"""The bodies that `model.body` can name: the built-in ones, and those that a config registers."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from adv_core.errors import UserError
from adv_lm.code_hash import hash_source

if TYPE_CHECKING:
    from adv_lm.language.body import Body

_BodyClass = TypeVar("_BodyClass", bound="type[Body]")

BUILT_IN = {
    "lstm": "adv_lm.lstm.body:LSTM",
    "transformer": "adv_lm.gpt.body:Transformer",
    "llama": "adv_lm.llama.body:Llama",
}

_registered: dict[str, tuple["type[Body]", str | None]] = {}  # the class, and its source's hash


def register_body(name: str) -> Callable[[_BodyClass], _BodyClass]:
    """A class decorator that lets `model.body` name a `Body`. It replaces any earlier one."""
    from adv_lm.language.body import Body  # it imports JAX, which a config need not

    if not isinstance(name, str):
        raise TypeError('register_body takes a name, as in @register_body("gru").')
    if name in BUILT_IN:
        raise ValueError(f"The body {name!r} is built in. Register yours under another name.")

    def register(body: _BodyClass) -> _BodyClass:
        if not (isinstance(body, type) and issubclass(body, Body)):
            raise TypeError(f"The body {name!r} must subclass adv_lm.language.body.Body.")
        _registered[name] = body, hash_source(body)
        return body

    return register


def find_body(name: str) -> "type[Body]":
    """The body of this name."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    if name not in _registered:
        raise UserError(
            f"model.body={name} is not among the known bodies "
            f"({', '.join([*BUILT_IN, *_registered])}). Give the file that registers it as "
            "--config=FILE; in Python, call load_config(FILE) first."
        )
    return _registered[name][0]


def source_hash(name: str) -> str | None:
    """A hash of a registered body's code; None for a built-in one, or if Python has no source."""
    return _registered[name][1] if name in _registered else None
