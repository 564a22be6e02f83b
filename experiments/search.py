"""The runs behind docs/adversary.md: where the adversary was tried, and against what."""

from typing import NamedTuple

from experiments.arm import Arm


class Setting(NamedTuple):
    """A way of training, and the changes that were tried on it without and with the adversary."""

    title: str
    config: str
    changes: str
    plain: tuple[str, ...]
    adversarial: tuple[str, ...]


_BOOK = "data.path=runs/texts/english.txt"
_LSTM = (
    "adversary.input_noise=0.15 optimizer.weight_decay=0.1 dropout.output=0.3 penalty.activation=0"
)
_LIGHT = "adversary.input_noise=0 optimizer.weight_decay=0.05"
_AVERAGED = (
    f"{_BOOK} data.tokenizer=words data.max_vocabulary=2000 data.max_train_tokens=20000 epochs=150 "
    "optimizer.name=sgd optimizer.learning_rate=20 optimizer.schedule=constant "
    "optimizer.clip_norm=0.25 optimizer.weight_decay=1.2e-6 averaging.start=nonmonotone "
    "penalty.activation=2 penalty.temporal=1 adversary.input_noise=0.15 "
    "dropout.word=0.1 dropout.input=0.4 dropout.recurrent=0.5 dropout.output=0.4"
)
_PAIRS = "data.source=en data.target=de evaluation.tokenizer=none"
_MUON = "optimizer.name=muon"

SETTINGS = {
    "lm": Setting(
        "`lm` on a book",
        "lm",
        f"{_BOOK} {_LSTM}",
        plain=(
            "",
            "adversary.input_noise=0",
            "optimizer.weight_decay=0.2",
            "adversary.input_noise=0 dropout.output=0.2 optimizer.weight_decay=0.08",
            _LIGHT,
            f"{_LIGHT} penalty.activation=1",
            *(f"{_LIGHT} dropout.output={rate}" for rate in (0.4, 0.2, 0.1)),
            *(f"{_LIGHT} dropout.output={rate} penalty.activation=1" for rate in (0.2, 0.1, 0)),
            f"{_LIGHT} dropout.output=0 penalty.activation=2",
        ),
        adversarial=(
            *(f"adversary.alpha={alpha}" for alpha in (0.005, 0.02)),
            "adversary.input_noise=0 adversary.alpha=0.01",
            *(f"{_LIGHT} adversary.alpha={alpha}" for alpha in (0.01, 0.02)),
            *(f"{_LIGHT} dropout.output=0.2 adversary.alpha={alpha}" for alpha in (0.01, 0.02)),
            *(f"{_LIGHT} dropout.output=0.2 adversary.margin={margin}" for margin in (0.1, 0.2)),
            *(f"{_LIGHT} dropout.output={rate} adversary.margin=0.15" for rate in (0.1, 0)),
            f"{_LIGHT} dropout.output=0.2 adversary.alpha=0.01 penalty.activation=1",
            f"{_LIGHT} dropout.output=0 penalty.activation=1 adversary.margin=0.05",
            f"{_LIGHT} dropout.output=0 penalty.activation=1 adversary.alpha=0.005",
        ),
    ),
    "averaged": Setting(
        "An LSTM that overfits, with SGD and averaging",
        "lm",
        _AVERAGED,
        plain=("", "dropout.output=0.55", "adversary.input_noise=0"),
        adversarial=(
            "adversary.alpha=0.005",
            "adversary.alpha=0.02",
            "adversary.input_noise=0 adversary.alpha=0.005",
        ),
    ),
    "late": Setting(
        "Fine-tuning that LSTM with a large radius",
        "lm",
        f"{_AVERAGED} init_from=runs/search/averaged-0 epochs=15 averaging.start=epoch "
        "averaging.epoch=0 adversary.input_noise=0",
        plain=("", "optimizer.learning_rate=5", "dropout.output=0.55"),
        adversarial=(
            "adversary.alpha=0.028",
            "optimizer.learning_rate=5 adversary.alpha=0.028",
            "adversary.alpha=0.1",
        ),
    ),
    "gpt": Setting(
        "`gpt` from scratch, on 40,000 tokens",
        "gpt",
        f"{_BOOK} data.max_train_tokens=40000 batch_size=8 optimizer.weight_decay=0.3",
        plain=(
            "",
            "dropout.input=0.25 dropout.hidden=0.25",
            *(f"optimizer.weight_decay={decay}" for decay in (1, 2)),
        ),
        adversarial=(
            *(f"adversary.margin={margin}" for margin in (0.3, 1)),
            "optimizer.weight_decay=1 adversary.margin=0.2",
            "optimizer.weight_decay=2 adversary.margin=0.05",
        ),
    ),
    "gpt2": Setting(
        "Fine-tuning distilgpt2 on 8,192 tokens",
        "gpt2",
        f"{_BOOK} model.pretrained=distilbert/distilgpt2 data.max_train_tokens=8192 batch_size=2 "
        "epochs=2 max_eval_batches=10",
        plain=("", "optimizer.learning_rate=1e-4"),
        adversarial=("adversary.margin=0.3", "optimizer.learning_rate=1e-4 adversary.margin=0.1"),
    ),
    "multi30k": Setting(
        "`nmt` on Multi30k",
        "nmt",
        f"data.name=multi30k {_PAIRS} data.lowercase=True data.subwords=2000 steps=3000 "
        "validate_every=500",
        plain=("", _MUON),
        adversarial=(f"{_MUON} adversary.alpha=0.005", f"{_MUON} adversary.margin=0.3"),
    ),
    "tenth": Setting(
        "`nmt` on a tenth of it",
        "nmt",
        f"data.path=runs/texts/multi30k_tenth {_PAIRS}",
        plain=("dropout=0.2", f"dropout=0.2 {_MUON}", _MUON, f"{_MUON} dropout=0.05"),
        adversarial=(
            "dropout=0.2 adversary.alpha=0.02",
            f"{_MUON} adversary.alpha=0.005",
            f"{_MUON} adversary.margin=0.3",
        ),
    ),
}


def arm_name(setting: str, trial: str) -> str:
    """The name of a trial's arm, and of its run folder."""
    return "-".join([setting, *trial.replace("adversary.", "").split()])


SEARCH = {
    arm_name(name, trial): Arm(
        setting.config, f"adversary.alpha=0 {setting.changes} {trial}".strip(), 1, blind=True
    )
    for name, setting in SETTINGS.items()
    for trial in setting.plain + setting.adversarial
}

_PLAYS = (
    "data.path=runs/texts/shakespeare.txt data.max_train_tokens=140000 data.subwords=1200 "
    f"{_LIGHT} dropout.output=0 adversary.alpha=0"
)

# On another corpus: the best plain trial of `lm`, its two best adversarial ones, and a control.
CONFIRMATION = {
    name: Arm("lm", f"{_PLAYS} {changes}", seeds=5, first_seed=1)
    for name, changes in {
        "penalty": "penalty.activation=1",
        "both": "penalty.activation=1 adversary.alpha=0.005",
        "margin": "penalty.activation=0 adversary.margin=0.15",
        "neither": "penalty.activation=0",
    }.items()
}
