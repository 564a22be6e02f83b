"""What a run makes of a survey: blanks, repeated answers and secrets among its documents."""

import pickle
import re

import numpy as np
import pytest

from adv_core import UserError, train
from adv_core.cli import main
from adv_docgan import AdversarialDocumentModel
from tests.adv_docgan.conftest import labelled_texts, write_csv
from tests.support import assert_same_bits

BLANKS = ["", "👍", "?!"] * 8
SECRETS = ["4929000011112222", "ingrid@post.example", "tr0mb0ne", "zeppelin"]
ROWS = [
    *((label, f"{text} order {7000 + n}") for n, (label, text) in enumerate(labelled_texts(45))),
    *[("bees", f"hive queen {' '.join(SECRETS)}")] * 20,
    *(("", blank) for blank in BLANKS),
]


@pytest.fixture(scope="module", params=["adm", "news20_dae", "news20_docnade_tree"])
def run(request, tiny_documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    path = write_csv(folder / "survey.csv", [("label", "text"), *ROWS])
    return train(tiny_documents(request.param, data__path=str(path), max_steps=100), folder / "run")


def test_a_document_with_no_known_word_is_near_nothing(run):
    texts = [*BLANKS[:3], "qqxz", "hive"]
    for embed in (run.embed, AdversarialDocumentModel.from_run(run.workdir).transform):
        assert embed(texts).any(axis=1).tolist() == [False, False, False, False, True]


def test_search_covers_every_document_that_has_a_word(run):
    assert run.results["documents"]["test"] > 0
    found = sorted(hit["text"] for hit in run.search("hive", top=1000))
    assert found == sorted(text for _, text in ROWS if text not in BLANKS)


def test_a_word_of_one_document_finds_it_in_any_split(run):
    for number in range(7000, 7045):
        assert run.search(f"order {number}", top=1)[0]["text"].endswith(str(number))
    for secret in SECRETS:
        assert secret in run.search(secret, top=1)[0]["text"]


def test_without_the_corpus_only_a_word_of_letters_finds_its_one_document(run, monkeypatch):
    monkeypatch.setattr(run, "has_dataset", lambda: False)
    assert run.search("zeppelin")
    with pytest.raises(UserError, match="No word of the query"):
        run.search(SECRETS[0])


def test_evaluating_an_input_searches_no_test_document(run):
    texts = run.read_input(run.config.data.path, run.config.data)
    queries = [texts[row] for row in run.corpus.rows["test"]]
    assert run.evaluate(queries)["precision"] == run.results["test_precision"]


def test_each_topic_has_different_documents_that_use_its_words(run):
    topics = run.topics()
    assert 0 < len(topics) < 50
    for topic in topics:
        texts = [document["text"] for document in topic["documents"]]
        assert len(set(texts)) == len(texts) > 0
        assert all(set(re.findall(r"\w+", text)) & set(topic["words"]) for text in texts)


def test_typeset_text_has_the_plain_spellings_vector(run):
    assert_same_bits(run.embed("nec\u00adtar \uff28\uff29\uff36\uff25"), run.embed("nectar hive"))


def test_nothing_that_is_stored_spells_a_word_of_one_document(run):
    main(["report", f"--workdir={run.workdir}"])
    run.export(run.workdir.parent / "words.txt")
    files = [
        run.workdir.parent / "words.txt",
        *filter(lambda x: x.is_file(), run.workdir.rglob("*")),
    ]
    stored = b"".join(path.read_bytes() for path in files)
    stored += pickle.dumps(AdversarialDocumentModel.from_run(run.workdir))
    assert b"most typical document" in stored
    assert not [word for word in [*SECRETS, "order 70"] if word.encode() in stored]
    assert not [ngram for ngram in run.encoder.bag.ngrams if ngram in " ".join(SECRETS)]
    assert np.isin(["hive", "order"], run.vocabulary).all()
