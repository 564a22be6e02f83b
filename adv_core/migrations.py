"""Bringing what an older release stored to today's format. No other code asks for a version.

A task has one `Step` for each format, in `Task.migrations`. A step gives every key that its format
added the value under which the run behaves as it did. So a default may change, and no stored run
changes with it.
"""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from adv_core.config import find_task, flatten
from adv_core.storage import digest

FORMAT_VERSION = 3

Settings = Mapping[str, Any]  # a config, by dotted key


class Step(NamedTuple):
    """What brings a config from the format before to this one.

    Attributes:
      added: the new keys. A config that resumes the run must agree with them, as with any key.
      kept: the new keys that name a rule which the older release had built in, such as its split.
        The run keeps these, whatever a config says.
      convert: returns new values for keys whose meaning has changed.
    """

    added: Settings = MappingProxyType({})
    kept: Settings = MappingProxyType({})
    convert: Callable[[Settings], Settings] = lambda _: {}


# Format 1 kept no ledger. These are the files that it wrote beside the fixed ones.
FILES_WITHOUT_A_LEDGER = (
    "vocabulary.txt",
    "subwords.model",
    "term_weights.npy",
    "topics.txt",
    "map.png",
    "precision_recall.png",
    "evaluation/documents_*",
    "evaluation/dynamic_*",
    "evaluation/*.beam*.txt",
    "evaluation/*.references.txt",
)

_SHARED_STEPS = {2: Step(added={"data.format": ""}), 3: Step(added={"data.quoting": "auto"})}
_ABOUT = (
    "format_version",
    "first_format_version",
    "versions",
    "data_fingerprint",
    "data_summary",
    "dependencies",
    "inherited",
    "chosen",
)


def migrate_manifest(
    saved: Mapping[str, Any], read_words: Callable[[], list[str] | None]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a `config.json` of any format as today's: what it says of the run, and its settings.

    Args:
      saved: the file's object.
      read_words: reads the run's `vocabulary.txt`, or gives None if there is none.
    """
    about = {key: value for key, value in saved.items() if key in _ABOUT}
    settings = flatten({key: value for key, value in saved.items() if key not in _ABOUT})
    version = about["format_version"]
    if version < 2:
        about = _about_in_format_2(about, settings, read_words)
    if about["first_format_version"] == 1:
        about["inherited"] = []  # under format 2, such a run listed its whole recipe here
    if version < 3:  # the run's config gave values that the same config may now leave to the task
        about["chosen"] = [name for name, x in find_task(settings["task"]).keys.items() if x.chosen]
    return about, migrate_settings(settings, version)


def migrate_settings(settings: Settings, version: int) -> dict[str, Any]:
    """Returns a config of format `version` as one of today's, with every key."""
    migrated = dict(settings)
    for step in _steps_after(version, settings["task"]):
        migrated = {**step.added, **step.kept, **migrated}
        migrated |= step.convert(migrated)
    return migrated


def kept_keys(first_version: int, task: str) -> tuple[str, ...]:
    """Returns the keys that hold the old rules of a run that began in this format."""
    return tuple(key for step in _steps_after(first_version, task) for key in step.kept)


def misreading_note(first_version: int) -> str:
    """Returns why an old run's data may differ though its files do not, to end an error with."""
    note = ""
    if first_version < 3:
        note += (
            " If the files are unchanged, train with --workdir and the key that says how they were "
            "read: data.quoting (doubled, backslash or none), data.layout (splits, labels or "
            "flat), data.format or the columns."
        )
    if first_version < 2:
        note += (
            " Or advtext 0.1.0 misread them (it took the syntax of CSV or JSON for text, say, or "
            "lost rows or files). Such a run still answers --input, but cannot be resumed."
        )
    return note


def _steps_after(version: int, task: str) -> Iterator[Step]:
    for target in range(version + 1, FORMAT_VERSION + 1):
        for steps in (_SHARED_STEPS, find_task(task).migrations):
            if target in steps:
                yield steps[target]


def _about_in_format_2(
    about: Mapping[str, Any], settings: Settings, read_words: Callable[[], list[str] | None]
) -> dict[str, Any]:
    """Format 2 knows a run's other inputs by content. None stands for a hash that is lost."""
    dependencies: dict[str, str | None] = {}
    if settings.get("init_from"):
        dependencies["init_from"] = None
    elif settings.get("data.vocabulary"):
        words = read_words()
        if words is not None:
            dependencies["data.vocabulary"] = digest([], words)
    added = {"first_format_version": 1, "dependencies": dependencies}
    return {"data_summary": "", **about, **added}
