"""The `adversary` keys of both softmax models. It imports no JAX, so that configs load at once."""

from typing import Any

from ml_collections import ConfigDict

from adv_core.config import NOT_NEGATIVE, Key
from adv_core.errors import UserError

_RADII = ("alpha", "epsilon", "margin")

ADVERSARY_KEYS = {
    "adversary.alpha": Key(0.005, NOT_NEGATIVE),
    "adversary.epsilon": Key(0.0, NOT_NEGATIVE),
    "adversary.margin": Key(0.0, NOT_NEGATIVE),
    "adversary.gate": Key(True),
}


class _DefaultRadius(ConfigDict):
    """An `adversary` section whose radius gives way to one of the other kind that the user sets.

    A margin is one kind, and `alpha` and `epsilon` are the other. Setting 0 counts too, so that
    `alpha=0` is no adversary on any config.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        defaults = self.__dict__.get("_defaults")
        if key in _RADII and defaults:
            replaced = {"alpha", "epsilon"} if key == "margin" else {"margin"}
            for name in defaults & replaced:
                super().__setitem__(name, 0.0)
            self.__dict__["_defaults"] = defaults - replaced - {key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__["_defaults"] = state.get("_defaults")  # which a copy would otherwise lose


def with_default_radius(config: ConfigDict) -> ConfigDict:
    """Marks the config's radius as a default. Two radii that are set after this are refused."""
    section = _DefaultRadius(config.adversary.to_dict()).lock()
    is_one = len(_radius_keys(config)) == 1
    section.__dict__["_defaults"] = {key for key in _RADII if is_one and section[key]}
    with config.ignore_type():
        config.adversary = section
    return config


def switch_off_adversary(config: ConfigDict) -> None:
    """Sets a config to plain training: no adversary and no input noise."""
    config.adversary.update(dict.fromkeys(_RADII, 0.0), input_noise=0.0)


def check_one_radius(config: ConfigDict) -> None:
    """Raises `UserError` if the radius is given in two ways."""
    settings = [f"{key}={config[key]}" for key in _radius_keys(config)]
    if len(settings) > 1:
        raise UserError(
            f"{settings[0]} and {settings[1]} are both set, and each is a way to give the "
            "radius. Set one of them to 0."
        )


def radius_switch(config: ConfigDict) -> str:
    """The radius at 0 and at the config's value, as `--vary` takes it. The input noise stays.

    A config without one gets the radius that did best on its kind of model in docs/adversary.md.
    """
    keys = _radius_keys(config)
    if keys:
        return f"{keys[0]}=0,{config[keys[0]]}"
    is_gpt = config.model.get("body") == "transformer"
    return "adversary.margin=0,0.05" if is_gpt else "adversary.alpha=0,0.005"


def _radius_keys(config: ConfigDict) -> list[str]:
    return [f"adversary.{key}" for key in _RADII if config.adversary[key]]
