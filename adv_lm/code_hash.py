"""Hashes of a user's class or function, by which a run notices an edit.

They leave out comments, layout and the rest of the file, so that a config's `epochs` can change
under a run. They are made from source, so that a run resumes under a newer Python or JAX.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from ml_collections import ConfigDict

_LIBRARY_FOLDERS = (
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    Path(__file__).parent,
    Path(__file__).parents[1] / "adv_core",
)


def hash_source(definition: Any) -> str | None:
    """Hashes a definition and those in its file that it uses; None if Python has no source."""
    try:
        file = inspect.getfile(definition)
    except (OSError, TypeError):  # a notebook's class, or one made inside `get_config`
        file = inspect.unwrap(definition.__call__).__code__.co_filename
    linecache.checkcache(file)
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell with magics
        return None
    used = [node for node in ast.walk(tree) if _name(node) == definition.__name__]
    if not used:
        return None
    for node in used:  # it grows until no new definition is found
        names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        used.extend([other for other in tree.body if other not in used and names & _defines(other)])
    return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()[:24]


def outside_values(function: Any) -> Iterator[str]:
    """Describes the values, and the user's other code, that a function refers to.

    Its source does not show those of an enclosing function, another file or a notebook's cell.
    """
    values, seen = _referred_to(function), {id(function)}
    for value in values:  # it grows with what each value holds
        if isinstance(value, int | float | str):
            yield repr(value)
        elif isinstance(value, np.ndarray | np.generic) or _is_jax_array(value):
            yield hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
        elif id(value) not in seen:
            seen.add(id(value))
            if inspect.isfunction(value) and _is_users(value):
                yield hash_function(value)
            values.extend(_held_by(value))


def _held_by(value: Any) -> list[Any]:
    """What a collection, or an object or function that the user has made, holds."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping | ConfigDict):
        return [*value.keys(), *value.values()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isfunction(value) and _is_users(value):
        return _referred_to(value)
    if inspect.isfunction(value) and "<locals>" in value.__qualname__:  # such as a schedule
        return _closed_over(value)
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isclass(value) and _is_users(value):
        return [x for name, x in vars(value).items() if callable(x) or not name.startswith("_")]
    if _is_users(type(value)):
        return [type(value), *getattr(value, "__dict__", {}).values()]
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []


def _referred_to(function: Any) -> list[Any]:
    """A function's defaults, closure and globals, and what it takes from the user's modules."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    codes = list(_codes(function.__code__))
    reads = [one for code in codes for one in dis.Bytecode(code) if one.opname == "LOAD_GLOBAL"]
    values += _closed_over(function)
    values += [function.__globals__.get(name) for name in sorted({one.argval for one in reads})]
    attributes = sorted({name for code in codes for name in code.co_names})
    for module in [value for value in values if inspect.ismodule(value) and _is_users(value)]:
        values += [vars(module).get(name) for name in attributes]
    return values


def _closed_over(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return values


def _is_jax_array(value: Any) -> bool:
    """Without importing JAX, which a config need not. A tracer has no values."""
    return type(value).__name__ == "ArrayImpl"


def hash_function(function: Any) -> str:
    """`hash_source`, or a hash of the bytecode of a function that was typed at a prompt."""
    codes = list(_codes(function.__code__))
    constants = [x for code in codes for x in code.co_consts if not isinstance(x, CodeType)]
    compiled = repr([constants, [(code.co_code, code.co_names) for code in codes]])
    return hash_source(function) or hashlib.sha256(compiled.encode()).hexdigest()[:24]


def _name(node: ast.AST) -> str | None:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return node.name
    return "<lambda>" if isinstance(node, ast.Lambda) else None


def _defines(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
        return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set()


def _codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_users(value: Any) -> bool:
    """Whether a function, class or module is no library's."""
    if inspect.isclass(value):  # one from a config file or a notebook has no module with a file
        module = sys.modules.get(value.__module__)
        return module is None or module.__name__ == "__main__" or _is_users(module)
    try:
        file = inspect.getfile(value)
    except TypeError:  # a built-in module
        return False
    is_installed = any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
    return not (is_installed or file.startswith(("<frozen", "<string>")))
