"""Making sure that the runs of a comparison differ only in what it varies."""

from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from adv_core.config import find_task, flatten
from adv_core.errors import UserError
from adv_core.plan import with_choices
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


def older_rules(runs: Sequence[RunFolder], arms: Sequence[ConfigDict]) -> dict[str, Any]:
    """Returns the rules of any stored run from an older release, but for those that are varied.

    Among them are the values that those runs share, for keys that today's config leaves open.
    """
    manifests = (run.manifest() for run in runs)
    older = [one for one in manifests if one and one.kept]
    if not older:
        return {}
    old = older[0]
    rules = {key: old.settings[key] for key in old.kept if len({arm[key] for arm in arms}) == 1}
    for key in old.chosen:
        values = {one.settings.get(key) for one in older}
        if len(values) == 1 and all(arm[key] is None for arm in arms):
            rules[key] = values.pop()
    return rules


def check_limits(run: RunFolder, arm: ConfigDict) -> None:
    """A run cannot go back, so under a lower limit it would have trained longer than its pair."""
    manifest = run.manifest()
    if manifest is None:
        return
    arm = with_choices(arm, manifest)
    now = flatten(arm)
    for key in sorted(find_task(arm.task).keys.resuming(arm, "free") - {"max_eval_batches"}):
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
