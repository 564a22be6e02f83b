"""The runs behind docs/results.md: for each study, its arms by name."""

from typing import NamedTuple

from experiments.adversary_trials import TRIALS


class Arm(NamedTuple):
    """A config, what is changed in it, and how many seeds it runs with."""

    config: str
    changes: str = ""  # KEY=VALUE, separated by spaces
    seeds: int = 3
    first_seed: int = 0
    baselines: bool = False  # whether TF-IDF and LSA are scored on its words
    sees_test: bool = True  # an arm of a search records validation figures only
    measured: bool = False  # whether it records all that `compare` would
    geometry: bool = False  # whether it records the curves of the diversity plots
    against: str = ""  # an earlier arm, whose run folder the paired bootstrap needs


_BESTS_INPUT = "data.vocabulary= data.keep_headers=False data.idf_power=2.0 model.centre=True"

_DOCUMENT_TRIALS = {
    "margin 70": "adversary.negatives=generator adversary.margin=70",
    "margin 150": "adversary.negatives=generator adversary.margin=150",
    "pull-away 10": "adversary.negatives=generator adversary.pull_away=10",
    "pull-away 100": "adversary.negatives=generator adversary.pull_away=100",
    "corruption 0.4": "model.corruption=0.4",
    "corruption 0.85": "model.corruption=0.85",
    "no weight decay": "optimizer.weight_decay=0",
    "weight decay 12": "optimizer.weight_decay=12",
    "not centred": "model.centre=False",
    "leak 0.2": "model.leak=0.2",
    "idf power 1": "data.idf_power=1",
    "Glover's words": "data.vocabulary=glover",
    "headers kept": "data.keep_headers=True",
}

_DECAYS = ("optimizer.weight_decay=0.1", "optimizer.weight_decay=0.3")

_CONFIRMED = {
    "noise": "dynamic.enabled=False adversary.alpha=0",
    "both": "dynamic.enabled=False",
}

STUDIES = {
    "documents": {
        "adm": Arm("news20_adm", baselines=True),
        "adm_ae": Arm("news20_adm_ae"),
        "dae": Arm("news20_dae"),
        "docnade": Arm("news20_docnade", seeds=1),
        "docnade_tree": Arm("news20_docnade_tree"),
        "best": Arm("news20_best", baselines=True),
        "docnade_as_best": Arm("news20_docnade_tree", _BESTS_INPUT, seeds=1),
        "best_generator": Arm("news20_best", "adversary.negatives=generator"),
        "best_shuffled": Arm("news20_best", "adversary.negatives=shuffled"),
        "best_random": Arm("news20_best", "adversary.negatives=random"),
        "binary_shuffled": Arm("news20_adm", "adversary.negatives=shuffled", seeds=1),
        "binary_random": Arm("news20_adm", "adversary.negatives=random", seeds=1),
        "dae_weighted": Arm("news20_dae", "data.weighting=tfidf data.idf_power=1.0", seeds=1),
    },
    "document_search": {
        name: Arm("news20_best", changes, seeds=1, sees_test=False)
        for name, changes in _DOCUMENT_TRIALS.items()
    },
    "translation": {
        "adversary": Arm("multi30k_tiny", seeds=1),
        "baseline": Arm("multi30k_tiny:baseline", seeds=1, against="adversary"),
    },
    "adversary_search": {
        trial.name(arm): Arm("ptb_small", trial.changes(arm), 1, sees_test=False, measured=True)
        for trial in TRIALS
        for arm in trial.arms
    },
    "transfer": {  # whether the search's best setting suits each config's own text
        f"{config}-{change}": Arm(config, change, seeds, sees_test=False)
        for config, seeds, changes in (
            ("lm", 3, _DECAYS),
            ("ptb_small", 1, (*_DECAYS, "adversary.alpha=0.002")),
        )
        for change in changes
    },
    "confirmation": {  # without seed 0, which chose the adversary
        name: Arm("ptb_small", changes, first_seed=1, measured=True, geometry=True)
        for name, changes in _CONFIRMED.items()
    },
}
