"""From `--vary` and `--tune` to a comparison's arms, and the settings that each may take."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from ml_collections import ConfigDict

from adv_core.config import find_task, flatten, with_overrides
from adv_core.errors import UserError

Arm = dict[str, ConfigDict]  # its settings by name; there is only one unless it is tuned
Grid = Mapping[str, Sequence[str]]  # each key's values, as overrides

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")


def plan_arms(
    config: ConfigDict, vary: Sequence[str], tune: Sequence[str], given_keys: Collection[str] = ()
) -> list[Arm]:
    """Returns an arm for each combination of `vary`, with a setting for each one of `tune`.

    An arm is not tuned in a key that it ignores, or that it has switched off. A tuned strength of
    the adversary takes the place of the config's, of whatever kind, unless the user gave that.
    """
    task = find_task(config.task)
    varied = _grid("--vary", vary or [task.adversary_switch(config)], config)
    tuned = _grid("--tune", sorted(tune), config)
    for key in given_keys:
        is_switched = not vary and str(config[key]) in varied.get(key, ())
        if key in tuned or (key in varied and not is_switched):
            raise UserError(f"The runs differ in {key}, so --config.{key} cannot set it.")
    strengths = set(task.adversary_strengths)
    held = {key for key in given_keys if config[key]} | set(varied if vary else ())
    replaced = strengths - held if strengths & set(tuned) else set()

    arms: list[Arm] = []
    seen, used = [], set()
    for choice in _combinations(varied):
        off = _switched_off(with_overrides(config, choice), varied, strengths)
        if not vary and not arms:  # the adversary's baseline is plain, whatever its switch
            off |= strengths
        untuned = with_overrides(config, choice | dict.fromkeys(replaced, "0"))
        arm = {}
        for point in _combinations({key: tuned[key] for key in tuned if key not in off}):
            effective = _effective(point, with_overrides(untuned, point))
            setting = with_overrides(untuned, effective)
            used |= {*effective, *_effective(choice, setting)}
            if flatten(setting) not in seen:
                seen.append(flatten(setting))
                arm[",".join(f"{key}={setting[key]}" for key in choice | effective)] = setting
        if not arm:
            raise UserError("--tune would make two arms the same. Vary a key that is not tuned.")
        arms.append(arm)
    for key in {**varied, **tuned}:
        if key not in used:
            raise UserError(f"A comparison cannot take {key}, which has no effect on its arms.")
    return arms


def _grid(flag: str, texts: Sequence[str], config: ConfigDict) -> Grid:
    grid = {}
    for text in texts:
        key, _, listed = text.removeprefix("config.").partition("=")
        typed = _COMMA_OUTSIDE_BRACKETS.split(listed)
        if len(typed) < 2:
            raise UserError(f"{flag} takes a key and two values or more, KEY=A,B; not {text}.")
        if key in ("seed", "task"):
            raise UserError(f"{flag} cannot take {key}.")
        if config.init_from and find_task(config.task).keys.is_inherited(key):
            raise UserError(f"{flag} cannot take {key}, since init_from sets it.")
        if key in grid:
            raise UserError(f"{flag} cannot take {key} twice.")
        # Parsed and printed again, so that 1e-3 and 0.001 find the same runs.
        values = [str(with_overrides(config, {key: one.strip()})[key]) for one in typed]
        for value in values:
            if values.count(value) > 1:
                raise UserError(f"{flag} names {key}={value} twice.")
        grid[key] = values
    return grid


def _combinations(grid: Grid) -> Iterator[dict[str, str]]:
    for values in itertools.product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def _switched_off(arm: ConfigDict, varied: Grid, strengths: set[str]) -> set[str]:
    """The varied keys that are 0 in an arm and, if that leaves it plain, every strength."""
    off = {key for key in varied if not arm[key]}
    switches = strengths & set(varied)
    if switches and switches <= off:
        return off | strengths
    return off


def _effective(overrides: Mapping[str, str], config: ConfigDict) -> dict[str, str]:
    """The overrides that have an effect under a config. An option has none if its section has."""
    keys = find_task(config.task).keys
    ignored = tuple(f"{name}." for name, key in keys.items() if key.ignored_if(config))
    return {key: text for key, text in overrides.items() if not f"{key}.".startswith(ignored)}
