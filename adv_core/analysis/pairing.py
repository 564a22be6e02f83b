"""Making sure that the runs of a comparison differ only in what it varies."""

from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from adv_core.config import flatten
from adv_core.errors import UserError
from adv_core.plan import load_parent, parent_digest, with_settings
from adv_core.workdir.folder import Manifest, RunFolder


class SharedInputs:
    """Holds the runs that name one input to one content, so that a difference is the arms' own."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[str, str]] = {}

    def add_run(self, arm: ConfigDict, manifest: Manifest, name: str) -> None:
        """Refuses a run whose inputs differ from those of the runs before it."""
        self._add("the data", repr(flatten(arm.data)), manifest.data_fingerprint, name)
        for key, content in manifest.dependencies.items():
            if content is None:
                raise UserError(
                    f"{name} is too old to say what {key} held when it began, so it cannot be "
                    "paired. Choose another --workdir."
                )
            self._add(key, arm[key], content, name)

    def add_parent(self, arm: ConfigDict) -> None:
        """`init_from` as it is now. Runs that have begun do not need it, so it may be gone."""
        if ("init_from", arm.init_from) in self._seen:
            try:
                content = parent_digest(load_parent(arm))
            except UserError:
                return
            self._add("init_from", arm.init_from, content, "a new run")

    def has_several_datasets(self) -> bool:
        """Whether arms with different `data` keys have read different examples."""
        return len({seen[0] for (key, _), seen in self._seen.items() if key == "the data"}) > 1

    def _add(self, key: str, value: str, content: str, name: str) -> None:
        first_content, first_name = self._seen.setdefault((key, value), (content, name))
        if content != first_content:
            raise UserError(
                f"{first_name} and {name} cannot be paired, since {key} has changed between them. "
                "Choose another --workdir."
            )


def as_their_runs_began(
    arms: Mapping[str, ConfigDict], runs: Mapping[str, Sequence[RunFolder]]
) -> dict[str, ConfigDict]:
    """Returns the arms, with the rules of any stored run from an older release."""
    manifests = (run.manifest() for own in runs.values() for run in own)
    old = next((one for one in manifests if one and one.kept), None)
    if old is None:
        return dict(arms)
    first, *others = map(flatten, arms.values())
    varied = [key for key in first if any(other[key] != first[key] for other in others)]
    rules = {key: old.settings[key] for key in old.kept if key not in varied}
    return {name: with_settings(arm, rules) for name, arm in arms.items()}


def check_limits(run: RunFolder, arm: ConfigDict, keys: set[str]) -> None:
    """A run cannot go back, so under a lower limit it would have trained longer than its pair."""
    manifest = run.manifest()
    if manifest is None:
        return
    now = flatten(arm)
    for key in sorted(keys):
        before = manifest.settings.get(key)
        if key != "max_steps" and before not in (None, now[key]) and _is_past_its_first_phase(run):
            raise UserError(
                f"{run.name} ended a phase with {key}={before}, so it cannot be paired with runs "
                f"that have {now[key]}. Choose another --workdir."
            )
        if type(now[key]) is int and (before is None or now[key] < before):
            raise UserError(
                f"{run.name} trained with {key}={before}, so a comparison cannot lower that to "
                f"{now[key]}. Choose another --workdir."
            )


def _is_past_its_first_phase(run: RunFolder) -> bool:
    progress = run.checkpoints.newest()
    return progress is not None and progress.phase > 0
