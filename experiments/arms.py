"""The runs behind docs/results.md: for each study, its arms by name."""

from typing import NamedTuple


class Arm(NamedTuple):
    """A config, what is changed in it, and how many seeds it runs with."""

    config: str
    changes: str = ""  # KEY=VALUE, separated by spaces
    seeds: int = 3
    first_seed: int = 0
    baselines: bool = False  # whether TF-IDF and LSA are scored on its words
    diversity: bool = False  # whether to record `compare`'s metrics and the embedding's curves
    bzip2: bool = False  # whether to record the bits that bzip2 adds for the held-out text
    against: str = ""  # an earlier arm, whose run folder the paired bootstrap needs


_INPUT_OF_BEST = (
    "data.vocabulary= data.word_rule=english data.keep_headers=False data.idf_power=2.0 "
    "model.centre=True"
)

_SHAKESPEARE = (
    "data.path=runs/texts/shakespeare data.subwords=1000 model.embedding_size=256 "
    "model.layer_sizes=256 batch_size=32 optimizer.learning_rate=0.008 epochs=28 "
    "dropout.output=0.35 adversary.input_noise=0.1"
)


def _book(config: str, language: str, changes: str = "") -> Arm:
    return Arm(config, f"data.path=runs/texts/{language}.txt {changes}".strip(), 1, bzip2=True)


STUDIES = {
    "books": {
        **{name: _book("lm", name) for name in ("english", "french", "russian", "chinese")},
        "gpt": _book("gpt", "english"),
        "distilgpt2": _book("gpt2", "english", "model.pretrained=distilbert/distilgpt2"),
        "shakespeare": Arm("lm", _SHAKESPEARE, seeds=1, bzip2=True),
    },
    "documents": {
        "adm": Arm("news20_adm", baselines=True),
        "adm_ae": Arm("news20_adm_ae"),
        "dae": Arm("news20_dae"),
        "docnade": Arm("news20_docnade", seeds=1),
        "docnade_tree": Arm("news20_docnade_tree"),
        "best": Arm("news20_best", baselines=True),
        "docnade_as_best": Arm("news20_docnade_tree", _INPUT_OF_BEST, seeds=1),
        "best_generator": Arm("news20_best", "adversary.negatives=generator"),
        "best_shuffled": Arm("news20_best", "adversary.negatives=shuffled"),
        "best_random": Arm("news20_best", "adversary.negatives=random"),
        "binary_shuffled": Arm("news20_adm", "adversary.negatives=shuffled", seeds=1),
        "binary_random": Arm("news20_adm", "adversary.negatives=random", seeds=1),
    },
    "translation": {
        "adversary": Arm("multi30k_tiny", seeds=1),
        "baseline": Arm("multi30k_tiny:baseline", seeds=1, against="adversary"),
    },
    "confirmation": {  # without seed 0, which was used to choose α
        "noise": Arm(
            "ptb_small", "dynamic.enabled=False adversary.alpha=0", first_seed=1, diversity=True
        ),
        "both": Arm("ptb_small", "dynamic.enabled=False", first_seed=1, diversity=True),
    },
}
