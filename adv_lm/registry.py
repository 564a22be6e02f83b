"""The losses that a config file registers, for `loss.name`. It imports no JAX."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from adv_core.errors import UserError
from adv_core.storage import digest
from adv_lm.code_hash import hash_function, outside_values

_Loss = TypeVar("_Loss", bound=Callable[..., Any])

ADVERSARIAL, PLAIN = BUILT_IN = "adversarial", "cross_entropy"

_registered: dict[str, tuple[Callable[..., Any], str]] = {}  # the function, and its source's hash


def register_loss(name: str) -> Callable[[_Loss], _Loss]:
    """A decorator that lets `loss.name` name a function. It replaces any earlier one.

    The function takes `adv_lm.token_loss.Tokens`, and `loss.options` as keywords. It returns each
    token's loss, or a pair of that and a dict of metrics to log.
    """
    if not (isinstance(name, str) and name.replace("-", "_").isidentifier()):
        raise TypeError('register_loss takes a name of one word, as in @register_loss("focal").')
    if name in BUILT_IN:
        raise ValueError(f"The loss {name!r} is built in. Register yours under another name.")

    def register(function: _Loss) -> _Loss:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise TypeError(f"The loss {name!r} must be a function.")
        _registered[name] = function, hash_function(inspect.unwrap(function))
        return function

    return register


def find_loss(name: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """The registered function of this name, if it takes these options."""
    if name not in _registered:
        raise UserError(
            f"loss.name={name} is not among the known losses "
            f"({', '.join([*BUILT_IN, *_registered])}). Give the file that registers it as "
            "--config=FILE; in Python, call load_config(FILE) first."
        )
    function, _ = _registered[name]
    signature = inspect.signature(function)
    try:
        signature.bind("tokens", **options)
    except TypeError as error:
        raise UserError(f"loss.options does not fit {name}{signature}: {error}.") from None
    return function


def loss_hash(name: str) -> str:
    """A hash of a registered loss's code, and of the values that it uses."""
    function, source = _registered[name]
    return digest([], source, list(outside_values(inspect.unwrap(function))))
