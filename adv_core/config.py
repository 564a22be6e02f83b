"""Loading, overriding and checking configs."""

import ast
import copy
import math
import os
import runpy
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from adv_core.errors import UserError, suggestion

Rule = tuple[Callable[[Any], bool], str]  # a test of a value, and what it asks for in words

POSITIVE: Rule = (lambda x: 0 < x < math.inf, "above 0")
NOT_NEGATIVE: Rule = (lambda x: 0 <= x < math.inf, "0 or more")
RATE: Rule = (lambda x: 0 <= x < 1, "at least 0 and below 1")

# Keys that change no update, and so may change when a run resumes.
RESUMABLE_KEYS = frozenset(
    {"max_steps", "max_eval_batches", "checkpoint_every", "log_every"}
    | {"micro_batch_size", "shard_state"}
)


def one_of(*choices: str) -> Rule:
    """The rule that a value is among `choices`."""
    return lambda x: x in choices, "one of " + ", ".join(choices)


def optional(rule: Rule) -> Rule:
    """`rule`, or None."""
    return lambda x: x is None or rule[0](x), f"{rule[1]}, or None"


SHARED_RULES: dict[str, Rule] = {
    "seed": (lambda x: 0 <= x < 2**32, "from 0 to 4294967295"),
    "max_steps": optional(NOT_NEGATIVE),
    "max_eval_batches": optional(POSITIVE),
    "checkpoint_every": POSITIVE,
    "log_every": POSITIVE,
    "batch_size": POSITIVE,
    "micro_batch_size": optional(POSITIVE),
    "data.quoting": one_of("auto", "doubled", "backslash", "none"),
    "precision": one_of("auto", "float32", "bfloat16"),
}


def shared_config(task: str) -> ConfigDict:
    """The keys that every task has. docs/reference.md describes them."""
    return ConfigDict(
        {
            "task": task,
            "seed": 0,
            "max_steps": placeholder(int),
            "max_eval_batches": placeholder(int),
            "checkpoint_every": 1000,
            "log_every": 50,
            "init_from": "",
            "batch_size": 32,
            "micro_batch_size": placeholder(int),
            "precision": "auto",
            "shard_state": False,
            "data": {"name": "", "path": "", "encoding": "utf-8", "format": "", "quoting": "auto"},
        }
    )


def shipped_configs() -> dict[str, Path]:
    """The configs that come with advtext, by name."""
    package = Path(__file__).parent
    folder = package / "shipped_configs"  # where the wheel puts the checkout's configs/
    folder = folder if folder.is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def split_config_name(name_or_path: str | os.PathLike[str]) -> tuple[Path, str]:
    """The config's file, and the variants after its colon."""
    name, variant = os.fspath(name_or_path), ""
    if ":" in Path(name).name:
        name, _, variant = name.rpartition(":")
    shipped = shipped_configs()
    path = shipped.get(name, Path(name).expanduser())
    if not path.is_file():
        hint = suggestion(path.stem, shipped) or f" The shipped ones are {', '.join(shipped)}."
        raise UserError(f"There is no config {name}.{hint}")
    return path, variant


def load_config(name_or_path: str | os.PathLike[str]) -> ConfigDict:
    """A shipped config by name (`"wt2_mos:tiny"`), or a Python file that defines `get_config`.

    The config is locked: setting a key that does not exist raises.
    """
    path, variant = split_config_name(name_or_path)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} defines no get_config(variant).")
        config = get_config(variant) if variant else get_config()
    except UserError:
        raise
    except Exception as error:  # the file is the user's code, so any failure is theirs to mend
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(f"{path}{''.join(lines[-1:])}: {error}") from error
    if not isinstance(config, ConfigDict) or "task" not in config:
        raise UserError(f"get_config in {path} must return a task's default_config(), changed.")
    return config.lock()


def parse_variants(variant: str, known: Collection[str]) -> set[str]:
    """The names in a comma-separated list of variants, all of which must be `known`."""
    names = {name.strip() for name in variant.split(",")} - {""}
    if unknown := sorted(names - set(known)):
        raise UserError(f"There is no variant :{unknown[0]}. This config has {', '.join(known)}.")
    return names


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value under its dotted key, with JSON's lists turned back into tuples."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = tuple(value) if isinstance(value, list) else value
    return flat


def override(config: ConfigDict, key: str, text: str) -> None:
    """Sets a dotted key from text typed on the command line, in the type that the key has."""
    check_known([key], flatten(config))
    section, _, name = key.rpartition(".")
    holder = config[section] if section else config
    kind = holder.get_type(name)
    try:
        holder[name] = _parse(text, kind)
    except (ValueError, TypeError, SyntaxError, KeyError):
        wanted = {int: "a whole number", float: "a number", bool: "True or False"}
        wanted_text = wanted.get(kind, "a list such as 400,400")
        raise UserError(f"{key} must be {wanted_text}, not {text!r}.") from None


def with_overrides(config: ConfigDict, overrides: Mapping[str, str]) -> ConfigDict:
    """A copy of the config, with `override` applied for each key."""
    config = copy.deepcopy(config)
    for key, text in overrides.items():
        override(config, key, text)
    return config


def _parse(text: str, kind: type) -> Any:
    if kind is str:
        return text
    if text.lower() == "none":
        return None
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    if kind is tuple:
        value = ast.literal_eval(text)
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    return kind(text)


def check_known(keys: Collection[str], known: Collection[str]) -> None:
    """Refuses the first key that is not `known`."""
    for key in keys:
        if key not in known:
            elsewhere = [k for k in known if k.endswith(f".{key}") or k.startswith(f"{key}.")]
            hint = f" Did you mean {elsewhere[0]}?" if elsewhere else suggestion(key, known)
            raise UserError(f"There is no config key {key}.{hint}")


def check_values(config: ConfigDict, rules: Mapping[str, Rule]) -> None:
    """Refuses the first value that breaks its key's rule. A key with no rule only needs a value."""
    for key, value in flatten(config).items():
        holds, wanted = rules.get(key, (lambda x: x is not None, "set"))
        try:
            valid = holds(value)
        except TypeError:
            valid = False
        if not valid:
            raise UserError(f"{key} must be {wanted}, not {value!r}.")
