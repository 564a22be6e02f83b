"""A run folder's `config.json`: the run's config, and its inputs by content."""

import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from adv_core.errors import UserError
from adv_core.migrations import FORMAT_VERSION, kept_keys, migrate_manifest
from adv_core.own_files import MANIFEST
from adv_core.storage import read_json, write_json
from adv_core.workdir.vocabulary import load_words

_LIBRARIES = ("advtext", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Manifest(NamedTuple):
    """What `config.json` says of a run.

    Attributes:
      settings: the config, by dotted key.
      data_fingerprint: a hash of the examples.
      data_summary: their sizes, in words.
      dependencies: for each other config key that names an input, such as `init_from`, a hash of
        what the run read there. It is None where the run is too old to have recorded one.
      inherited: the keys that the run took from its parent or its pretrained model. Its stored
        values for them hold, whatever a config says.
      kept: the keys that name an older release's rules, which hold in the same way.
      first_version: the format version in which the run began.
    """

    settings: dict[str, Any]
    data_fingerprint: str
    data_summary: str
    dependencies: dict[str, str | None]
    inherited: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    first_version: int = FORMAT_VERSION

    @property
    def kept_settings(self) -> dict[str, Any]:
        """The values that the run keeps, whatever the config that resumes it."""
        return {key: self.settings[key] for key in (*self.inherited, *self.kept)}


def read_manifest(folder: Path, name: str) -> Manifest | None:
    """The manifest of a folder called `name`, in today's format; None if it has none."""
    saved = read_json(folder / MANIFEST)
    if saved is None:
        return None
    if not {"format_version", "data_fingerprint", "task"} <= set(saved):
        raise UserError(f"{name}/{MANIFEST} is not advtext's. Choose another --workdir.")
    if saved["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{name} has format version {saved['format_version']}, and this advtext reads up to "
            f"version {FORMAT_VERSION}. Upgrade advtext."
        )

    def read_words() -> list[str] | None:
        return load_words(folder) if (folder / "vocabulary.txt").exists() else None

    about, settings = migrate_manifest(saved, read_words)
    return Manifest(
        settings,
        about["data_fingerprint"],
        about["data_summary"],
        about["dependencies"],
        tuple(about["inherited"]),
        kept_keys(about["first_format_version"], settings["task"]),
        about["first_format_version"],
    )


def write_manifest(folder: Path, config: ConfigDict, manifest: Manifest) -> None:
    """Writes `config`, and all of `manifest` but its settings."""
    about = {
        "format_version": FORMAT_VERSION,
        "first_format_version": manifest.first_version,
        "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "data_fingerprint": manifest.data_fingerprint,
        "data_summary": manifest.data_summary,
        "dependencies": manifest.dependencies,
        "inherited": manifest.inherited,
    }
    write_json(folder / MANIFEST, about | config.to_dict())
