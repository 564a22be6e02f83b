"""Which scores are one measure in two arms. Nothing trains: a task stands in for its run."""

import json
from types import SimpleNamespace

import pytest

from adv_core import load_config
from adv_core.analysis.measures import mismatches, obstacles
from adv_core.analysis.reporter import Reporter, find_reporter
from adv_core.config import find_task, with_overrides
from adv_docgan.evaluation import Corpus
from adv_lm.scoring import Scorer
from tests.adv_docgan.conftest import labelled_texts, write_csv
from tests.adv_lm.nmt.conftest import SPLITS, write_folder
from tests.support import sentences

BITS, PERPLEXITY = "valid_bits_per_byte", "valid_perplexity"
BLEU, MOSES = "valid_bleu", "valid_tokenised_bleu"
PRECISION, HALF_MATCH = "valid_precision.0.0002", "valid_half_match"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measures")
    usual = {"train": sentences(300), "valid": sentences(200, 1), "test": sentences(20, 2)}
    texts = {
        "text": usual,
        "more": usual | {"train": sentences(500, 3)},
        "other": usual | {"valid": sentences(200, 4)},
        "egret": usual | {"train": [x.replace("heron", "egret") for x in usual["train"]]},
        "sail": usual | {"train": [x.replace("ferry", "sail") for x in usual["train"]]},
    }
    for name, splits in texts.items():
        (folder / name).mkdir()
        for split, lines in splits.items():
            (folder / name / f"{split}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    records = (json.dumps({"text": f"{n} {x}"}) for n, x in enumerate(sentences(300)))
    (folder / "records.jsonl").write_text("\n".join(records))

    write_folder(folder / "pairs")
    write_folder(folder / "fewer", SPLITS | {"train": SPLITS["train"][::2]})
    write_folder(folder / "swapped", SPLITS | {"valid": SPLITS["test"], "test": SPLITS["valid"]})

    posts = [(label, str(n % 2), text) for n, (label, text) in enumerate(labelled_texts(150))]
    tables = {"posts": posts[:100], "fewer_posts": posts[:80]}
    for name, rows in tables.items():
        (folder / name).mkdir()
        for split, own in {"train": rows, "valid": posts[100:125], "test": posts[125:]}.items():
            write_csv(folder / name / f"{split}.csv", [("label", "parity", "text"), *own])
    return folder


def stand_in(name, settings):
    config = with_overrides(load_config(name), dict(x.split("=") for x in settings.split()))
    task = find_task(config.task)(config, None, None)
    manifest = SimpleNamespace(data_fingerprint=task.data_fingerprint)
    run = SimpleNamespace(config=config, dataset=task.dataset, has_chats=False)
    run.folder = SimpleNamespace(manifest=lambda: manifest)
    if config.task == "documents":
        run.corpus = Corpus.of(task.dataset, config)
        return run
    run.model, run.vocabulary = task.model, task.tokenizer
    if config.task == "translation":
        scorer = Scorer("en", config.data.lowercase, **config.evaluation.to_dict())
        run.results = scorer.score(["one"], ["one"]) | {"partial": bool(config.max_eval_batches)}
    return run


def fair(name, shared, first, second, keys, reporter=None):
    runs = [stand_in(name, f"{shared} {own}") for own in (first, second)]
    reporter = reporter or find_reporter(runs[0].config.task)
    found = mismatches([list(reporter.conditions(run)) for run in runs])
    return [key for key in keys if not obstacles([key], found)]


WORDS = "data.tokenizer=words"


@pytest.mark.parametrize(
    ("shared", "first", "second", "expected"),
    [
        ("", "adversary.alpha=0", "adversary.alpha=0.01", [BITS, PERPLEXITY]),
        ("", "evaluation.valid_columns=1", "evaluation.valid_columns=7", [BITS, PERPLEXITY]),
        ("", "", WORDS, []),
        ("", "", "data.tokenizer=bytes", [BITS]),
        ("data.path=records.jsonl", "", "data.tokenizer=bytes", [BITS]),
        ("data.subwords=320", "", "data.path=egret", [BITS]),  # two tokenizers of one size
        ("", "", "data.path=other", []),
        ("", "", "max_eval_batches=1000", [BITS, PERPLEXITY]),  # which leaves nothing out
        ("evaluation.valid_columns=2", "", "max_eval_batches=1", []),
        ("evaluation.valid_columns=2 max_eval_batches=1", "", "data.tokenizer=bytes", []),
        (WORDS, "", "data.path=more", [PERPLEXITY]),
        (WORDS, "", "data.max_vocabulary=10", []),
        (WORDS, "data.path=egret", "data.path=sail", []),  # one size, and other unknown words
    ],
)
def test_language_models(shared, first, second, expected, folder, monkeypatch):
    monkeypatch.chdir(folder)
    keys = [PERPLEXITY] if shared == WORDS else [BITS, PERPLEXITY]
    shared = f"data.path=text max_eval_batches=None {shared}"
    assert fair("lm:tiny", shared, first, second, keys) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("decoding.beam=1", [BLEU, MOSES, PERPLEXITY]),
        ("data.subwords=330", [BLEU, MOSES]),
        ("data.path=fewer", [BLEU, MOSES]),
        ("data.path=swapped", []),
        ("data.source=en data.target=de", []),
        ("data.lowercase=True", []),
        ("max_eval_batches=1", []),
        ("evaluation.tokenizer=char", [PERPLEXITY]),
        ("evaluation.moses=split_compounds", [BLEU, PERPLEXITY]),
    ],
)
def test_translators(change, expected, folder, monkeypatch):
    monkeypatch.chdir(folder)
    shared = "data.path=pairs data.source=de data.target=en data.subwords=360 max_eval_batches=None"
    assert fair("nmt:tiny", shared, "", change, [BLEU, MOSES, PERPLEXITY]) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("data.max_vocabulary=10", [PRECISION, HALF_MATCH]),
        ("data.label_column=parity", [HALF_MATCH]),
        ("data.path=fewer_posts", [HALF_MATCH]),
        ("data.max_documents=20", []),
        ("max_eval_batches=1 batch_size=10", []),
    ],
)
def test_document_models(change, expected, folder, monkeypatch):
    monkeypatch.chdir(folder)
    shared = "data.path=posts data.text_column=text data.label_column=label max_eval_batches=None"
    assert fair("adm:tiny", shared, "", change, [PRECISION, HALF_MATCH]) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("adversary.alpha=0.01", ["any"]),
        ("data.path=more/../text", ["any"]),
        ("data.path=more", []),
        ("data.subwords=270", []),
        ("max_eval_batches=77", []),
    ],
)
def test_a_task_that_says_nothing_is_held_to_the_same_data(change, expected, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert fair("lm:tiny", "data.path=text", "", change, ["any"], Reporter()) == expected
