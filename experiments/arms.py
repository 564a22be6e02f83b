"""The runs behind the manual's tables: for each study, its arms by name."""

from typing import NamedTuple


class Arm(NamedTuple):
    """A config, what is changed in it, and how many seeds it runs with."""

    config: str
    changes: str = ""  # KEY=VALUE, separated by spaces; the last for a key holds
    seeds: int = 3
    first_seed: int = 0
    baselines: bool = False  # whether TF-IDF and LSA are scored on its words
    rivals: bool = False  # whether to record precision at 1 and 10 and, for `adm`, its rivals'
    bzip2: bool = False  # whether to record the bits that bzip2 adds for the held-out text
    real_text: bool = False  # whether to record how it translates capitals and keeps numbers
    blind: bool = False  # whether the test results stay out of the record
    log: bool = False  # whether to record the lines of metrics.jsonl


COLLECTIONS = {
    "banking77": "data.path=runs/texts/banking77 data.label_column=category",
    "clinc150": "data.path=runs/texts/clinc150",
    "thucnews": "data.path=runs/texts/thucnews",
    "news20": "data.name=news20 data.keep_headers=False",
    "stackoverflow": "data.path=runs/texts/stackoverflow.csv",
    "10kgnad": "data.path=runs/texts/10kgnad.csv",
}

SIZES = (20_000, 200_000)  # documents

_SHAKESPEARE = (
    "data.path=runs/texts/shakespeare data.subwords=1000 model.embedding_size=256 "
    "model.layer_sizes=256 batch_size=32 optimizer.learning_rate=0.008 epochs=28 "
    "dropout.output=0.35 penalty.activation=0 optimizer.weight_decay=0.1 "
    "adversary.alpha=0.005 adversary.input_noise=0.1"
)

_PLAIN_MULTI30K = "steps=6000 r_drop=0 dropout=0.2 optimizer.name=adamw data.subwords=10000"

_RAW_MULTI30K = "data.source=en data.target=de data.name=multi30k_raw"
_TICO19 = "data.source=en data.target=fr data.path=runs/texts/all.en-fr.tmx"
_SHUFFLED = "data.path=runs/texts/shuffled data.source=en data.target=de"  # see misaligned.py
_BRIEF_MULTI30K = (
    "data.lowercase=False evaluation.tokenizer=auto data.subwords=4000 model.layers=2 steps=1200 "
    "r_drop=0 dropout=0.1 averaged_checks=0 validate_every=400 optimizer.warmup_steps=120 "
    "optimizer.learning_rate=0.006 checkpoint_every=200"
)

_WIDE_PTB = (
    "model.embedding_size=672 model.layer_sizes=672 batch_size=80 epochs=12 adversary.alpha=0 "
    "sampled_softmax.share=0.92 dropout.word=0.1 dropout.input=0.45 dropout.recurrent=0.4 "
    "dropout.output=0.4 dynamic.enabled=False cache.enabled=False evaluation.test_columns=10 "
    "checkpoint_every=300"
)
_ADAM_PTB = "optimizer.name=adam batch_size=40 optimizer.weight_decay=3e-6"
_TWO_RATES = (
    "optimizer.learning_rate=0.008 optimizer.weight_decay=0.15 optimizer.embedding_factor=2.5 "
    "optimizer.embedding_l2=3e-6"
)
_NARROW_PTB = (
    "model.embedding_size=400 model.layer_sizes=400 epochs=8 dropout.input=0.35 "
    "dropout.recurrent=0.3 dropout.output=0.3"
)


def _wide_ptb(changes: str = "") -> Arm:
    return Arm("ptb_small", f"{_WIDE_PTB} {changes}".strip(), seeds=1, blind=True)


def _adam_ptb(changes: str) -> Arm:
    return _wide_ptb(f"{_ADAM_PTB} {changes}")


def _narrow_ptb(changes: str = "") -> Arm:
    return _adam_ptb(f"{_NARROW_PTB} optimizer.learning_rate=0.005 {changes}")


def _two_rates(changes: str) -> Arm:
    return _wide_ptb(f"{_NARROW_PTB} {_TWO_RATES} {changes}")


def _first_epochs(config: str, epochs: int) -> Arm:
    changes = (
        f"epochs={epochs} finetune.rounds=0 dynamic.enabled=False evaluation.test_columns=10 "
        "log_every=200 checkpoint_every=100"
    )
    return Arm(f"{config}:baseline", changes, seeds=1, blind=True, log=True)


def _news20(model: str, changes: str = "", seeds: int = 3) -> Arm:
    return Arm(f"news20_{model}", f"data.hold_out=rows {changes}".strip(), seeds)


def _glover(config: str, texts: str) -> Arm:
    changes = f"data.name= data.path=runs/texts/glover_{texts} data.hold_out=rows figures=False"
    return Arm(config, changes, seeds=1)


def _lines(size: int) -> Arm:
    changes = f"data.path=runs/texts/lines_{size}.jsonl model.encoder=runs/texts/static_minilm"
    return Arm("adm_encoder", f"{changes} figures=False", seeds=1)


def _book(config: str, language: str, changes: str = "") -> Arm:
    return Arm(config, f"data.path=runs/texts/{language}.txt {changes}".strip(), 1, bzip2=True)


STUDIES = {
    "published": {
        "ptb_awd": _first_epochs("ptb_awd", 3),
        "ptb_awd_again": _first_epochs("ptb_awd", 1)._replace(first_seed=1),
        "ptb_mos": _first_epochs("ptb_mos", 1),
    },
    "ptb_medium_search": {  # 10.3M parameters, or 5.3M if narrow
        "wide": _wide_ptb(),
        "decay": _wide_ptb("optimizer.weight_decay=0.15"),
        "slow_decay": _wide_ptb("optimizer.learning_rate=0.004 optimizer.weight_decay=0.6"),
        "long": _adam_ptb(
            "epochs=30 optimizer.learning_rate=0.004 optimizer.warmup_steps=100 dropout.input=0.5 "
            "dropout.recurrent=0.45 dropout.output=0.5 sampled_softmax.share=0.95"
        ),
        "narrow_muon": _wide_ptb(
            f"{_NARROW_PTB} optimizer.learning_rate=0.008 optimizer.weight_decay=0.15"
        ),
        "narrow": _narrow_ptb(),
        "narrow_slow": _narrow_ptb("optimizer.learning_rate=0.0025"),
        "narrow_light": _narrow_ptb("optimizer.weight_decay=1e-6"),
        "narrow_fast": _narrow_ptb("optimizer.weight_decay=1e-6 optimizer.learning_rate=0.012"),
        "narrow_sample": _narrow_ptb("optimizer.weight_decay=1e-6 sampled_softmax.words=4096"),
        "two_rates_fast": _two_rates("optimizer.learning_rate=0.016 optimizer.weight_decay=0.075"),
        "two_rates_decay": _two_rates("optimizer.weight_decay=0.4"),
        "two_rates_deep": _two_rates(
            "model.layer_sizes=640,400 dropout.hidden=0.15 optimizer.learning_rate=0.006 "
            "optimizer.embedding_factor=3"
        ),
        "two_rates_wide": _two_rates(
            "model.layer_sizes=672 model.embedding_size=672 dropout.input=0.45 dropout.output=0.4 "
            "optimizer.learning_rate=0.006"
        ),
    },
    "ptb_medium": {
        "plain": Arm("ptb_medium", "adversary.alpha=0 adversary.input_noise=0", seeds=2),
        "adversarial": Arm("ptb_medium", "adversary.alpha=0.005 adversary.input_noise=0.15", 2),
    },
    "books": {
        **{name: _book("lm", name) for name in ("english", "french", "russian", "chinese")},
        "gpt_plain": _book("gpt", "english", "adversary.margin=0"),
        "distilgpt2": _book(
            "gpt2", "english", "model.pretrained=distilbert/distilgpt2 adversary.margin=0.05"
        ),
        "shakespeare": Arm("lm", _SHAKESPEARE, seeds=1, bzip2=True),
    },
    "documents": {
        "adm": _news20("adm")._replace(baselines=True),
        "adm_scaled": _news20("adm", "adversary.learned_scale=True"),
        "adm_ae": _news20("adm_ae", "adversary.learned_scale=True"),
        "dae": _news20("dae"),
        "docnade": _news20("docnade", seeds=1),
        "docnade_tree": _news20("docnade_tree"),
        "weighted": _news20("best:autoencoder"),
    },
    "glover": {  # `python -m experiments.glover` writes its texts
        "docnade_tree_bodies": _glover("news20_docnade_tree", "bodies"),
        "dae_bodies": _glover("news20_dae", "bodies"),
        "code": _glover("experiments/glover.py", "posts"),
        "code_bodies": _glover("experiments/glover.py", "bodies"),
    },
    "collections": {
        **{name: Arm("adm", data, rivals=True) for name, data in COLLECTIONS.items()},
        **{
            f"{name}_autoencoder": Arm("adm:autoencoder", data, seeds=1, rivals=True)
            for name, data in COLLECTIONS.items()
        },
        "best": Arm("news20_best", baselines=True),
    },
    "encoder": {name: Arm("adm_encoder", data, rivals=True) for name, data in COLLECTIONS.items()},
    "sizes": {str(size): _lines(size) for size in SIZES},  # see sizes.py
    "translation": {
        "baseline": Arm("multi30k_tiny", _PLAIN_MULTI30K),
        "short": Arm("multi30k_tiny", "steps=6000", seeds=2),
        "r_drop": Arm("multi30k_tiny"),
    },
    "shipping": {
        "brief": Arm("multi30k_tiny", f"{_SHUFFLED} {_BRIEF_MULTI30K}", seeds=1),
        "member": Arm("multi30k_tiny", "checkpoint_every=200"),
    },
    "real_text": {
        "varied": Arm("nmt", _RAW_MULTI30K, real_text=True),
        "plain": Arm("nmt", f"{_RAW_MULTI30K} data.varied=0"),
        "varied_6000": Arm("nmt", f"{_RAW_MULTI30K} data.subwords=6000", seeds=1, real_text=True),
        "less_varied_6000": Arm(
            "nmt", f"{_RAW_MULTI30K} data.varied=0.2 data.subwords=6000", seeds=1, blind=True
        ),
        "plain_6000": Arm(
            "nmt", f"{_RAW_MULTI30K} data.varied=0 data.subwords=6000", seeds=2, real_text=True
        ),
        "tico19": Arm("nmt", _TICO19, seeds=1, real_text=True),
    },
}
