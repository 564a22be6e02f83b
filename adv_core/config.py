"""Declaring keys, loading and checking configs, and finding their tasks. It imports no JAX."""

import ast
import copy
import functools
import importlib.metadata
import math
import os
import runpy
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ml_collections import ConfigDict, FieldReference

from adv_core.errors import UserError, place_in, suggestion

if TYPE_CHECKING:
    from adv_core.progress import Progress
    from adv_core.task import Task

Rule = tuple[Callable[[Any], bool], str]  # a test of a value, and what it asks for in words

POSITIVE: Rule = (lambda x: 0 < x < math.inf, "above 0")
NOT_NEGATIVE: Rule = (lambda x: 0 <= x < math.inf, "0 or more")
RATE: Rule = (lambda x: 0 <= x < 1, "at least 0 and below 1")
_SET: Rule = (lambda x: x is not None, "set")


def one_of(*choices: str) -> Rule:
    """The rule that a value is among `choices`."""
    return lambda x: x in choices, "one of " + ", ".join(choices)


def at_least(least: int) -> Rule:
    """The rule that a value is `least` or more."""
    return lambda x: x >= least, f"at least {least}"


def between(least: int, most: int) -> Rule:
    """The rule that a value is from `least` to `most`, both included."""
    return lambda x: least <= x <= most, f"from {least} to {most}"


class Key(NamedTuple):
    """All that the shared machinery knows of one config key.

    Attributes:
      default: its value in `default_config()`. An empty dict is a section that takes any keys.
      rule: what its value must satisfy.
      type: for a key whose default is None, the type of its other values.
      resuming: whether it may change when a run resumes. A "fixed" key may not, and a "free" one
        may. An "inert" one changes no result, rounding aside, so a finished run stays finished.
        A "scoring" one changes only the final evaluation, which a finished run then repeats.
        A "reading" one says where or how to read the data, and may change if the examples do not.
      fixed_if: whether a config makes a free key fixed.
      reached: for a free key that is a limit, how far a run has come. It cannot be set below that.
      inherited: whether a run takes it from the parent that `init_from` names.
      splits: whether it decides what is held out. A run on its parent's data takes it from the
        parent, which would otherwise have trained on the held-out examples.
      automatic: for an inherited key whose value depends on other keys, what it stands for.
      chosen: whether None stands for a value that suits the data. See `Task.choose`.
      names_code: whether it may name a user's code. A run keeps no copy of that, so it resumes only
        while the key's hash in `Task.dependencies` is the same.
      ignored_if: whether it has no effect under a config, and so cannot be compared.
    """

    default: Any
    rule: Rule = _SET
    type: Any = None
    resuming: Literal["fixed", "free", "inert", "scoring", "reading"] = "fixed"
    fixed_if: Callable[[ConfigDict], bool] = lambda _: False
    reached: "Callable[[Progress], int] | None" = None
    inherited: bool = False
    splits: bool = False
    automatic: Callable[[ConfigDict], Any] | None = None
    chosen: bool = False
    names_code: bool = False
    ignored_if: Callable[[ConfigDict], bool] = lambda _: False

    @property
    def may_be_none(self) -> bool:
        """Whether None is one of its values."""
        return self.default is None or self.chosen


class Keys(dict[str, Key]):
    """A task's keys, by dotted name."""

    def defaults(self, task: str) -> ConfigDict:
        """A config of the task of this name, with every key at its default."""
        nested: dict[str, Any] = {"task": task}
        for name, key in self.items():
            section, _, last = name.rpartition(".")
            holder = nested.setdefault(section, {}) if section else nested
            holder[last] = key.default
            if key.may_be_none:  # a reference keeps its type while it holds None
                holder[last] = FieldReference(key.default, key.type or type(key.default))
        return ConfigDict(nested)

    def rules(self) -> dict[str, Rule]:
        """Each key's rule, for `check_values`."""
        return {
            name: _or_none(key.rule) if key.may_be_none else key.rule for name, key in self.items()
        }

    def resuming(self, config: ConfigDict, *kinds: str) -> set[str]:
        """The keys that are of these kinds of `Key.resuming`, under a config."""
        return {
            name for name, key in self.items() if key.resuming in kinds and not key.fixed_if(config)
        }

    def is_inherited(self, name: str) -> bool:
        """Whether a key, or the section that it is in, comes from a run's parent."""
        return any(key.inherited for own, key in self.items() if f"{name}.".startswith(f"{own}."))


def _or_none(rule: Rule) -> Rule:
    holds, wanted = rule
    return lambda x: x is None or holds(x), f"{wanted}, or None"


# docs/reference.md describes them.
SHARED_KEYS = Keys(
    {
        "seed": Key(0, between(0, 2**32 - 1)),
        "max_steps": Key(None, NOT_NEGATIVE, int, resuming="free", reached=lambda run: run.step),
        "max_eval_batches": Key(None, POSITIVE, int, resuming="free"),
        "checkpoint_every": Key(1000, POSITIVE, resuming="inert"),
        "log_every": Key(50, POSITIVE, resuming="inert"),
        "init_from": Key(""),
        "batch_size": Key(32, POSITIVE),
        "micro_batch_size": Key(None, POSITIVE, int, resuming="inert"),
        "precision": Key("auto", one_of("auto", "float32", "bfloat16")),
        "shard_state": Key(None, type=bool, resuming="inert"),
        "data.name": Key(""),
        "data.path": Key("", resuming="reading"),
        "data.encoding": Key("utf-8"),
        "data.format": Key("", resuming="reading"),
        "data.quoting": Key(
            "auto", one_of("auto", "doubled", "backslash", "none"), resuming="reading"
        ),
    }
)
SHARED_RULES = SHARED_KEYS.rules()


def shared_config(task: str) -> ConfigDict:
    """The keys that every task has, at their defaults."""
    return SHARED_KEYS.defaults(task)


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
        raise UserError(f"{place_in(str(path), error)}: {error}") from error
    if not isinstance(config, ConfigDict) or "task" not in config:
        raise UserError(f"get_config in {path} must return a task's default_config(), changed.")
    return config.lock()


def parse_variants(variant: str, known: Collection[str]) -> set[str]:
    """The names in a comma-separated list of variants, all of which must be `known`."""
    names = {name.strip() for name in variant.split(",")} - {""}
    unknown = sorted(names - set(known))
    if unknown:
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


def find_task(name: str) -> "type[Task]":
    """The installed task of this name."""
    return _task_entry(name).load()


@functools.cache  # a search reads a file of every installed package
def _task_entry(name: str) -> importlib.metadata.EntryPoint:
    tasks = importlib.metadata.entry_points(group="advtext.tasks")
    if name not in tasks.names:
        raise UserError(
            f"There is no task {name!r}. Installed: {', '.join(sorted(tasks.names)) or 'none'}. "
            "Install the package that has it; in a checkout, `pip install -r requirements.txt`."
        )
    return tasks[name]


def describe_task(name: str) -> str:
    """What the help and messages call a task: its entry in the `TITLES` beside its commands."""
    for entry in importlib.metadata.entry_points(group="advtext.commands", name=name):
        titles = getattr(importlib.import_module(entry.module), "TITLES", {})
        if name in titles:
            return titles[name]
    return f"the task {name}"


def resolve(settings: Mapping[str, Any]) -> ConfigDict:
    """Returns a config with these settings, and their task's defaults for any other keys."""
    task_class = find_task(settings["task"])
    config = task_class.default_config()
    open_sections = tuple(f"{name}." for name, key in task_class.keys.items() if key.default == {})
    check_known([key for key in settings if not key.startswith(open_sections)], flatten(config))
    with config.unlocked():
        config.update_from_flattened_dict(settings)
    return config


def override(config: ConfigDict, key: str, text: str) -> None:
    """Sets a dotted key from text typed on the command line, in the type that the key has.

    A section within a section, such as `loss.options`, takes new keys too. Each is read as a
    Python literal, or else as text.
    """
    section, _, name = key.rpartition(".")
    known = flatten(config)
    is_below_a_value = key.startswith(tuple(f"{one}." for one in known))
    options = config.get(section) if "." in section and not is_below_a_value else None
    if options is not None and name not in options:
        with options.unlocked():
            options[name] = _literal(text)
        return
    check_known([key], known)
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


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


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
        holds, wanted = rules.get(key, _SET)
        try:
            valid = holds(value)
        except TypeError:
            valid = False
        if not valid:
            raise UserError(f"{key} must be {wanted}, not {value!r}.")
