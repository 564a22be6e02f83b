"""The `compare` commands behind docs/adversary.md. Each adds a line to its record.

    python -m experiments.comparisons margin

A comparison that is already recorded is skipped, and one that was stopped resumes. Two read
Multi30k with wrong pairs, and SmolLM2's read samples of E2E and Banking77, from these commands:

    python -m experiments.misaligned --write=runs/texts/misaligned --share=0.4
    python -m experiments.misaligned --write=runs/texts/copied --share=0.3 --copied
    python -m experiments.few_answers
"""

import argparse
import platform
import subprocess
from pathlib import Path
from typing import Any

from adv_core.analysis.comparison import read_comparison
from experiments.run import ADVTEXT, record, recorded

STUDY = "adversary"

_SMALL = "--config=experiments/small_translator.py"
_RECORDED = ("bleu", "chrf", "exact_match", "perplexity", "precision.0.0002")

_POWERS = "decoding.length_power=1,1.5"
_PLAIN_KEYS = f"--tune=label_smoothing=0,0.1,0.2 --tune={_POWERS}"
_TUNED = f"{_SMALL} --tune=label_smoothing=0,0.1 --tune={_POWERS} --seeds=5"
_RAW_BLEU = "--config.evaluation.tokenizer=13a"
_VIEWS = (
    "--config=experiments/contrastive.py --config.figures=False "
    "--config.data.path=runs/texts/banking77 --config.data.label_column=category"
)
_BANKING = "--config=llama --config.data.path=runs/texts/few_banking77 --metric=exact_match"
_E2E = "--config=llama --config.data.path=runs/texts/few_e2e --metric=bleu"
_RATE = "optimizer.learning_rate"
_TUNED_BANKING = f"{_BANKING} --config.{_RATE}=0.006"

COMPARISONS = {
    "dropout": (  # which chose the config's, for the plain arm
        f"{_SMALL} --vary={_POWERS} --vary=dropout=0,0.05,0.15 "
        "--vary=label_smoothing=0,0.1 --seeds=1"
    ),
    "margin": f"{_SMALL} --tune=adversary.margin=0.5,1.5,3 {_PLAIN_KEYS} --seeds=5",
    "margin_alike": f"{_SMALL} --vary=adversary.margin=0,1.5,3 --config.seed=1 --seeds=5",
    "input": f"{_SMALL} --vary=adversary.input_epsilon=0,1,4 --vary={_POWERS} --seeds=1",
    "reverse": (
        f"{_TUNED} --vary=adversary.margin=0,1.5,3 --config.data.source=de --config.data.target=en"
    ),
    "misaligned": (
        f"{_TUNED} --tune=adversary.margin=1.5,3 {_RAW_BLEU} "
        "--config.data.path=runs/texts/misaligned"
    ),
    "copied": (  # at the settings that `misaligned` chose
        f"{_SMALL} --vary=adversary.margin=0,3 --config.decoding.length_power=1 "
        f"--config.seed=1 --seeds=5 {_RAW_BLEU} --config.data.path=runs/texts/copied"
    ),
    "banking_plain": f"{_BANKING} --vary={_RATE}=0.001,0.003 --vary=dropout.hidden=0,0.1 --seeds=1",
    "banking_rate": f"{_BANKING} --vary={_RATE}=0.006,0.012 --seeds=1",
    "banking_margin": f"{_TUNED_BANKING} --vary=adversary.margin=1,3 --seeds=1",
    "banking_noise": f"{_TUNED_BANKING} --vary=adversary.input_noise=0.01,0.05 --seeds=1",
    "banking_input": f"{_TUNED_BANKING} --vary=adversary.input_epsilon=0.3,1 --seeds=1",
    "e2e_plain": f"{_E2E} --vary={_RATE}=0.001,0.003,0.006 --seeds=1",
    "contrastive": (
        f"{_VIEWS} --vary=views.adversary=none,margin,input --tune=views.margin=1,3 "
        "--tune=views.epsilon=0.1,0.3 --tune=model.temperature=0.15,0.4 "
        "--tune=model.word_dropout=0.15,0.3 --seeds=5"
    ),
    "contrastive_alike": (  # above, the arms chose different word dropout
        f"{_VIEWS} --vary=views.adversary=none,input --config.model.temperature=0.4 "
        "--config.model.word_dropout=0.3 --config.seed=1 --seeds=5"
    ),
}


def summary(comparison: dict[str, Any]) -> dict[str, Any]:
    """The seeds, each trial's validation score, and each arm's main figures."""
    trials = comparison["search"]["trials"] if comparison["search"] else {}
    return {
        "seeds": comparison["seeds"],
        "search": {setting: trial["score"] for setting, trial in trials.items()},
        "arms": {
            setting: {key: x for key, x in arm["figures"].items() if key.endswith(_RECORDED)}
            for setting, arm in comparison["arms"].items()
        },
    }


def main() -> None:
    """Runs and records each comparison that is not recorded yet."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=COMPARISONS)
    parser.add_argument("--machine", default=platform.machine(), help="the hardware to record")
    options = parser.parse_args()
    for name in options.names:
        if any(line["name"] == name for line in recorded(STUDY)):
            continue
        flags, workdir = COMPARISONS[name], Path("runs", STUDY, name)
        subprocess.run([*ADVTEXT, "compare", *flags.split(), f"--workdir={workdir}"], check=True)
        comparison = read_comparison(workdir)
        assert comparison is not None
        about = {"name": name, "machine": options.machine, "flags": flags}
        record(STUDY, about | summary(comparison))


if __name__ == "__main__":
    main()
