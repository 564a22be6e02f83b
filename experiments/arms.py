"""The runs behind docs/results.md: for each study, its arms by name."""

from typing import NamedTuple


class Arm(NamedTuple):
    """A config, what is changed in it, and how many seeds it runs with."""

    config: str
    changes: str = ""  # KEY=VALUE, separated by spaces
    seeds: int = 3
    first_seed: int = 0
    baselines: bool = False  # whether TF-IDF and LSA are scored on its words
    rivals: bool = False  # whether to record precision at 1 and 10 and, for `adm`, its rivals'
    diversity: bool = False  # whether to record `compare`'s metrics and the embedding's curves
    bzip2: bool = False  # whether to record the bits that bzip2 adds for the held-out text
    against: str = ""  # an earlier arm, whose run folder the paired bootstrap needs


COLLECTIONS = {
    "banking77": "data.path=runs/texts/banking77 data.label_column=category",
    "clinc150": "data.path=runs/texts/clinc150",
    "thucnews": "data.path=runs/texts/thucnews",
    "news20": "data.name=news20 data.keep_headers=False",
    "stackoverflow": "data.path=runs/texts/stackoverflow.csv",
    "10kgnad": "data.path=runs/texts/10kgnad.csv",
}

_SHAKESPEARE = (
    "data.path=runs/texts/shakespeare data.subwords=1000 model.embedding_size=256 "
    "model.layer_sizes=256 batch_size=32 optimizer.learning_rate=0.008 epochs=28 "
    "dropout.output=0.35 adversary.input_noise=0.1"
)

_SHORT_PTB = (
    "epochs=10 optimizer.name=adamw optimizer.learning_rate=0.012 sampled_softmax.share=0 "
    "dynamic.enabled=False cache.enabled=False"
)


def _news20(model: str, changes: str = "", seeds: int = 3) -> Arm:
    return Arm(f"news20_{model}", f"data.hold_out=rows {changes}".strip(), seeds)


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
        "adm": _news20("adm")._replace(baselines=True),
        "adm_ae": _news20("adm_ae"),
        "dae": _news20("dae"),
        "docnade": _news20("docnade", seeds=1),
        "docnade_tree": _news20("docnade_tree"),
        "weighted": _news20("best:autoencoder"),
        **{
            f"weighted_{negatives}": _news20("best:autoencoder", f"adversary.negatives={negatives}")
            for negatives in ("generator", "shuffled", "random")
        },
        "binary_shuffled": _news20("adm", "adversary.negatives=shuffled", seeds=1),
        "binary_random": _news20("adm", "adversary.negatives=random", seeds=1),
    },
    "collections": {
        **{name: Arm("adm", data, rivals=True) for name, data in COLLECTIONS.items()},
        **{
            f"{name}_autoencoder": Arm("adm:autoencoder", data, seeds=1, rivals=True)
            for name, data in COLLECTIONS.items()
        },
        "best": Arm("news20_best", baselines=True),
    },
    "translation": {
        "adversary": Arm("multi30k_tiny", seeds=1),
        "baseline": Arm("multi30k_tiny:baseline", seeds=1, against="adversary"),
    },
    "confirmation": {  # without seed 0, which was used to choose α
        "noise": Arm("ptb_small", f"{_SHORT_PTB} adversary.alpha=0", first_seed=1, diversity=True),
        "both": Arm("ptb_small", _SHORT_PTB, first_seed=1, diversity=True),
    },
}
