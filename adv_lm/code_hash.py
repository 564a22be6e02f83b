"""Hashes of a user's class or function, by which a run notices an edit.

They leave out comments, layout and the rest of the file, so that a config's `epochs` can change
under a run. They are made from source, so that a run resumes under a newer Python or JAX.
"""

import ast
import contextlib
import dis
import hashlib
import inspect
import linecache
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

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


def outside_values(function: Any, seen: frozenset[Any] = frozenset()) -> Iterator[str]:
    """Describes the constants, and the user's other functions, that a function refers to.

    Its source does not show those of an enclosing function, another file or a notebook's cell.
    """
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    codes = list(_codes(function.__code__))
    reads = [one for code in codes for one in dis.Bytecode(code) if one.opname == "LOAD_GLOBAL"]
    values += [function.__globals__.get(name) for name in sorted({one.argval for one in reads})]
    attributes = sorted({name for code in codes for name in code.co_names})

    for value in values:  # it grows with what tuples and modules hold
        if isinstance(value, int | float | str):
            yield repr(value)
        elif isinstance(value, tuple):
            values.extend(value)
        elif inspect.ismodule(value):
            members = [vars(value).get(name) for name in attributes if _is_users(value)]
            values.extend(member for member in members if not inspect.ismodule(member))
        elif hasattr(value, "__array__") and not isinstance(value, type):
            yield hashlib.sha256(repr(np.asarray(value).tolist()).encode()).hexdigest()
        elif callable(value):
            other = inspect.unwrap(value)
            if inspect.isfunction(other) and _is_users(other) and other not in seen:
                yield hash_function(other)
                yield from outside_values(other, seen | {other})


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
    """Whether a function or module is no library's."""
    try:
        file = Path(inspect.getfile(value))
    except TypeError:  # a built-in module
        return False
    return not any(file.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
