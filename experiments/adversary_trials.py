"""Where the adversarial softmax might help: settings of `ptb_small` on the start of its corpus."""

from typing import NamedTuple

ARMS = ("plain", "noise", "adversary", "both")

_SMALL = (
    "data.max_train_tokens=100000 data.max_vocabulary=4000 "
    "dynamic.enabled=False evaluation.test_columns=10"
)
_SETTINGS = {
    "base": "",
    "late": "epochs=4 optimizer.learning_rate=0.003 init_from=runs/adversary_search/{start}-0",
    "penalty": "penalty.activation=2",
    "dropout": "dropout.word=0.1 dropout.input=0.4 dropout.recurrent=0.5 dropout.output=0.5",
    "wider": "model.embedding_size=400 model.layer_sizes=400",
    "deeper": "model.layer_sizes=256,256",
    "mos": "model.experts=3 dropout.latent=0.1",
    "longer": "epochs=40",
}
# With `base`, as many tries for the arms without an adversary as the others have radii.
_TUNING = {
    "decay_0.3": "optimizer.weight_decay=0.3",
    "decay_0.6": "optimizer.weight_decay=0.6",
    "rate_0.008": "optimizer.learning_rate=0.008",
    "output_0.4": "dropout.output=0.4",
}


class Trial(NamedTuple):
    """A setting, and the adversary's radius in the two arms that have one."""

    setting: str
    radius: str = ""  # none, for a trial of the other two arms alone

    @property
    def arms(self) -> tuple[str, ...]:
        """Those that it runs."""
        return ARMS if self.radius else ARMS[:2]

    def name(self, arm: str) -> str:
        """The run's name. Trials of one setting share their runs without the adversary."""
        return "-".join([self.setting, arm, *[self.radius] * (arm in ("adversary", "both"))])

    def changes(self, arm: str) -> str:
        """KEY=VALUE, separated by spaces."""
        has_noise, has_adversary = arm in ("noise", "both"), arm in ("adversary", "both")
        start = Trial("base", "").name("noise" if has_noise else "plain")
        adversary = {"alpha": "0", "input_noise": "0.15" if has_noise else "0"}
        if has_adversary:
            key, value = self.radius.split("=")
            adversary[key] = value
        own = (f"adversary.{key}={value}" for key, value in adversary.items())
        setting = (_SETTINGS | _TUNING)[self.setting].format(start=start)
        return " ".join([_SMALL, *setting.split(), *own])


TRIALS = [
    *(Trial("base", f"alpha={alpha}") for alpha in (0.0005, 0.002, 0.005, 0.01)),
    Trial("base", "epsilon=0.018"),  # about what α = 0.005 comes to, once the vectors have grown
    Trial("decay_0.3", "alpha=0.005"),  # the best of the tuning, so all four arms try it
    *(Trial(setting) for setting in _TUNING if setting != "decay_0.3"),
    *(Trial(setting, "alpha=0.005") for setting in _SETTINGS if setting != "base"),
]
