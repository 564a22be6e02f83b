"""The `adversary` and `loss` keys of both softmax models. It imports no JAX, as configs do not."""

from typing import Any, Self

from ml_collections import ConfigDict

from adv_core.config import NOT_NEGATIVE, Key
from adv_core.errors import UserError
from adv_lm.registry import ADVERSARIAL, BUILT_IN, PLAIN, find_loss

_RADII = ("alpha", "epsilon", "margin")


def has_own_loss(config: ConfigDict) -> bool:
    """Whether a registered loss takes the place of the paper's adversary."""
    return config.loss.name not in BUILT_IN


def _has_no_radius(config: ConfigDict) -> bool:
    return config.loss.name != ADVERSARIAL


def _has_no_gate(config: ConfigDict) -> bool:
    return not (config.adversary.alpha or config.adversary.epsilon)


ADVERSARY_KEYS = {
    "adversary.alpha": Key(0.005, NOT_NEGATIVE, ignored_if=_has_no_radius),
    "adversary.epsilon": Key(0.0, NOT_NEGATIVE, ignored_if=_has_no_radius),
    "adversary.margin": Key(0.0, NOT_NEGATIVE, ignored_if=_has_no_radius),
    "adversary.gate": Key(True, ignored_if=_has_no_gate),
    "adversary.input_epsilon": Key(0.0, NOT_NEGATIVE),
    "loss.name": Key(ADVERSARIAL, names_code=True),
    "loss.options": Key({}, ignored_if=lambda config: not has_own_loss(config)),
}


class _Section(ConfigDict):
    """A section with `notes`, which are no keys."""

    @classmethod
    def of(cls, section: ConfigDict, **notes: Any) -> Self:
        """A locked copy of a section, with these notes."""
        copy = cls(section.to_dict())
        copy.__dict__["notes"] = notes
        return copy.lock()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__["notes"] = state.get("notes")  # which a copy would otherwise lose


class _AdversarySection(_Section):
    """Its `defaults` give way to an adversary of another kind that the user sets, if `by_kind`.

    A margin is one kind, `alpha` and `epsilon` are another, and `input_epsilon` is the third.
    Setting a radius to 0 counts too, so that `alpha=0` is no adversary on any config.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if not self.__dict__.get("notes"):
            return
        defaults = self.notes["defaults"]
        defaults.pop(key, None)
        if self.notes["by_kind"] and (key in _RADII or (key == "input_epsilon" and value)):
            kind = {"alpha", "epsilon"} if key in ("alpha", "epsilon") else {key}
            for name in defaults.keys() - kind:
                super().__setitem__(name, 0.0)
                del defaults[name]

    def use_defaults(self, are_used: bool) -> None:
        """Gives the radii that the user has not set their default values, or else 0."""
        for name, value in self.notes["defaults"].items():
            super().__setitem__(name, value if are_used else 0.0)


class _LossSection(_Section):
    """Its `adversary` section has the default radius only under the adversarial loss."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "name" and self.__dict__.get("notes"):
            self.notes["adversary"].use_defaults(value == ADVERSARIAL)


def with_default_radius(config: ConfigDict, by_kind: bool = True) -> ConfigDict:
    """Marks the config's radius as a default, which gives way to what a user sets after this.

    That is another loss or, with `by_kind`, an adversary of another kind.
    """
    is_one = len(_radius_keys(config)) == 1
    defaults = {key: config.adversary[key] for key in _RADII if is_one and config.adversary[key]}
    adversary = _AdversarySection.of(config.adversary, defaults=defaults, by_kind=by_kind)
    loss = _LossSection.of(config.loss, adversary=adversary)
    with config.ignore_type():
        config.adversary, config.loss = adversary, loss
    return config


def switch_off_adversary(config: ConfigDict) -> None:
    """Sets a config to plain training: no adversary, registered loss or input noise."""
    config.adversary.update(dict.fromkeys(_RADII, 0.0), input_noise=0.0, input_epsilon=0.0)
    config.loss.name = ADVERSARIAL


def check_loss(config: ConfigDict) -> None:
    """Raises `UserError` for two radii, and for a registered loss that cannot be used as set."""
    check_one_radius(config)
    if has_own_loss(config):
        find_loss(config.loss.name, config.loss.options.to_dict())
    if _has_no_radius(config) and _radius_keys(config):
        (key,) = _radius_keys(config)
        raise UserError(
            f"{key}={config[key]} would have no effect, since loss.name={config.loss.name} "
            "replaces the paper's adversary. Set it to 0, and give tokens.cross_entropy any radius."
        )


def check_one_radius(config: ConfigDict) -> None:
    """Raises `UserError` if the radius is given in two ways."""
    settings = [f"{key}={config[key]}" for key in _radius_keys(config)]
    if len(settings) > 1:
        raise UserError(
            f"{settings[0]} and {settings[1]} are both set, and each is a way to give the "
            "radius. Set one of them to 0."
        )


def radius_switch(config: ConfigDict, best: str) -> str:
    """The config's adversary off and on, as `--vary` takes it. The input noise stays.

    That is its registered loss, or else its adversary on the input, or else its radius. A config
    with none gets `best`, the switch that did best on its kind of model in docs/adversary.md.
    """
    if has_own_loss(config):
        return f"loss.name={PLAIN},{config.loss.name}"
    if config.adversary.input_epsilon:
        return f"adversary.input_epsilon=0,{config.adversary.input_epsilon}"
    keys = _radius_keys(config)
    return f"{keys[0]}=0,{config[keys[0]]}" if keys else best


def _radius_keys(config: ConfigDict) -> list[str]:
    return [f"adversary.{key}" for key in _RADII if config.adversary[key]]
