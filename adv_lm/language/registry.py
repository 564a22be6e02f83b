"""The bodies that `model.body` can name: the built-in ones, and those that a config registers."""

import ast
import hashlib
import inspect
import linecache
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from adv_core.errors import UserError

if TYPE_CHECKING:
    from adv_lm.language.body import Body

_BodyClass = TypeVar("_BodyClass", bound="type[Body]")

BUILT_IN = {"lstm": "adv_lm.lstm.body:LSTM", "transformer": "adv_lm.gpt.body:Transformer"}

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
        _registered[name] = body, _hash_source(body)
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


def _hash_source(body: Any) -> str | None:
    """Hashes the class and the definitions in its file that it uses, less comments and layout.

    The rest of the file is left out, so that a config's `epochs` can change under a run.
    """
    try:
        file = inspect.getfile(body)
    except (OSError, TypeError):  # a notebook's class, or one made inside `get_config`
        file = inspect.unwrap(body.__call__).__code__.co_filename
    linecache.checkcache(file)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell with magics
        return None
    used: list[ast.AST] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and node.name == body.__name__
    ]
    if not used:
        return None
    for node in used:  # it grows until no new definition is found
        names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        used.extend([other for other in tree.body if other not in used and names & _defines(other)])
    return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()[:24]


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set()
