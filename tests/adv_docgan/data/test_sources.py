import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer

from adv_core import UserError, load_config, load_run, train
from adv_docgan.bag_of_words import BagOfWords, choose_vocabulary
from adv_docgan.data import corpora
from adv_docgan.data.collection import Collection, Document
from adv_docgan.data.sources import DocumentLoader, given_words, load_collection
from adv_docgan.data.words import fold, tokenise
from adv_docgan.task import DocumentModelling
from tests.adv_core.data.formats import write_tfds
from tests.adv_docgan.conftest import labelled_texts, write_csv

ROWS = labelled_texts(30)


def data(**keys):
    section = load_config("adm").data
    section.update(keys)
    return section


def collect(texts):
    return Collection.from_documents(map(Document, texts), "any")


def load(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_collection(data(path=str(path), **keys), None)


@pytest.fixture
def label_folders(tmp_path):
    for number, (label, text) in enumerate(ROWS):
        (tmp_path / "corpus" / label).mkdir(exist_ok=True, parents=True)
        (tmp_path / "corpus" / label / f"{number}.txt").write_text(text, encoding="utf-8")
    return tmp_path / "corpus"


@pytest.mark.parametrize("workdir", [".", pytest.param("runs/adm", marks=pytest.mark.slow)])
def test_a_run_inside_its_corpus_resumes_and_evaluates(workdir, label_folders, monkeypatch):
    monkeypatch.chdir(label_folders)
    monkeypatch.setenv("ADVTEXT_CACHE", "cache")
    config = load_config("adm:tiny")
    config.data.path, config.figures = ".", False
    for config.max_steps in (2, 4):
        assert train(config, workdir).results["step"] == config.max_steps
    assert "precision" in load_run(workdir).evaluate(split="test")
    assert len(load(label_folders)) == len(ROWS)


def test_only_documents_count_towards_a_folders_hash(label_folders, empty_cache):
    before = load(label_folders, layout="labels")
    (label_folders / "compared").mkdir()
    (label_folders / "compared" / "comparison.json").write_text('{"seeds": [0], "arms": {}}')
    for name in ("compared/report.html", "notes.txt", "bees/.DS_Store"):
        (label_folders / name).write_text("no document")
    assert load(label_folders, layout="labels").fingerprint == before.fingerprint
    assert len(list((empty_cache / "documents").iterdir())) == 1


@pytest.mark.parametrize("name", ["bees/config.json", "bees/comparison.json", "evaluation/1.txt"])
def test_a_document_that_is_only_named_like_a_runs_file_is_read(name, label_folders):
    (label_folders / name).parent.mkdir(exist_ok=True)
    (label_folders / name).write_text('{"seeds": 1, "text": "for the birds"}')
    assert len(load(label_folders)) == len(ROWS) + 1


def test_folders_named_for_splits_are_not_taken_for_labels(small_news):
    collection = load(small_news / "unpacked", encoding="latin-1")
    assert set(collection.labels) == set(dict(ROWS))
    assert collection.splits == ["test"] * 9 + ["train"] * 21


@given(size=st.integers(10, 500), labelled=st.booleans())
def test_every_document_is_in_exactly_one_split(size, labelled):
    documents = [Document(f"w{number}", "a" if labelled else "") for number in range(size)]
    rows = Collection.from_documents(documents, "any").split_rows(data())
    assert sorted(np.concatenate(list(rows.values()))) == list(range(size))
    assert len(rows["train"]) > len(rows["valid"]) > 0
    assert (len(rows["test"]) > 0) == labelled


def test_a_splits_examples_are_its_documents_as_read_and_in_order(tmp_path):
    rows = [("", "Two\nLines " * 50), *ROWS]
    section = data(path=str(write_csv(tmp_path / "a.csv", [("label", "text"), *rows])))
    expected = [{"text": rows[0][1]}, *({"text": text, "label": label} for label, text in ROWS)]
    for split, own in load_collection(section, None).split_rows(section).items():
        assert list(DocumentLoader(section).examples(None, split)) == [expected[n] for n in own]


@pytest.mark.parametrize(("column", "label"), [("label", {"label": "a"}), ("", {})])
def test_a_fasttext_label_is_no_part_of_a_text(column, label, tmp_path):
    (path := tmp_path / "a.txt").write_text("".join(f"__label__a w{n}\n" for n in range(10)))
    loader = DocumentLoader(data(path=str(path), label_column=column))
    assert next(loader.examples(None, "train")) == {"text": "w0", **label}


@pytest.mark.parametrize("slip", ["Bees", "bees.", "\uff42ees"])
def test_labels_that_look_alike_stay_apart_with_a_warning(slip, tmp_path):
    config = load_config("adm:tiny")
    config.data.path = str(write_csv(tmp_path / "a.csv", [("label", "text"), (slip, "a"), *ROWS]))
    sizes, *_, warning = DocumentModelling(config, None, None).summary.splitlines()
    assert sizes.endswith("4 labels.")
    assert repr(slip) in warning
    assert "'bees'" in warning


def test_words_of_any_script_stay_whole():
    assert tokenise("Погода, हिन्दी; ÉTÉ") == ["погода", "हिन्दी", "été"]


def test_the_vocabulary_and_its_weights_come_from_training_documents_only():
    collection = collect(["the gale gale gale frost 12", "the frost 12", "?", "unseen gale"])
    train = np.arange(3)
    english = data(idf_power=2.0, word_rule="english", ngram_size=0)
    assert choose_vocabulary(collection, train, english).words == ("frost",)
    assert set(choose_vocabulary(collection, train, data()).words) == {"the", "frost", "12"}
    bag = BagOfWords(("gale", "frost", "absent")).fit(collection, train, 2.0)
    counts = bag.read(collection).terms()
    weights = np.log1p([3, 1, 0]) * np.log([4 / 1, 4 / 2, 4]) ** 2
    np.testing.assert_allclose(
        bag.weigh(counts, "tfidf").toarray()[[0, 2]],
        [10 * weights / np.linalg.norm(weights), [0, 0, 0]],
        rtol=1e-6,
    )
    assert bag.weigh(counts, "binary").toarray()[0].tolist() == [1, 1, 0]
    assert bag.weigh(counts * 2, "log_counts").toarray()[0].tolist() == [2, 1, 0]


def test_the_words_kept_are_those_with_most_weight_rather_than_the_commonest():
    texts = [*["notice gale"] * 3, *["notice frost"] * 2, *["notice haze haze"] * 4]
    collection = collect(f"{text} {number}" for number, text in enumerate(texts))
    chosen = choose_vocabulary(collection, np.arange(9), data(max_vocabulary=2))
    assert chosen.words == ("haze", "gale")


def test_no_list_decides_which_words_count():
    collection = collect(["It is not up", "do not top it up", "雨 和 风", "风 和 大"])
    expected = {"it", "not", "up", "和", "风"}
    assert set(choose_vocabulary(collection, np.arange(4), data()).words) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("下雨。风", "下 雨 下雨 风"),
        ("コーヒー", "コ ー ヒ ー コー ーヒ ヒー コーヒー"),
        ("น้ำใจ", "น้ำ ใ จ น้ำใ ใจ น้ำใจ"),
        ("비가 온다", "비가 온다"),
    ],
)
def test_a_script_without_spaces_is_read_as_characters_and_their_pairs(text, words):
    assert tokenise(text) == words.split()
    assert tokenise("下雨", "english") == ["下雨"]  # as the vocabularies of stored runs have it


def test_terms_are_counted_as_scikit_learn_counts_words_and_ngrams():
    texts = ["banana card cards", "cards to me", "a banana card", "", "carded bandana"]
    collection, train = collect(texts), np.arange(4)
    chosen = choose_vocabulary(collection, train, data(ngram_size=4))
    words, ngrams = chosen.words, chosen.ngrams
    bag = BagOfWords(words, ngrams=ngrams)
    spaced = [ngram.replace("<", " ").replace(">", " ") for ngram in ngrams]
    expected = [
        CountVectorizer(vocabulary=words, token_pattern=r"\w+").transform(texts).toarray(),
        CountVectorizer(vocabulary=spaced, analyzer="char_wb", ngram_range=(4, 4))
        .transform(texts)
        .toarray(),
    ]
    assert {"<car", "ards", "ana>"} <= set(ngrams)
    assert not {"carded", "rded"} & {*words, *ngrams}
    np.testing.assert_array_equal(bag.read(collection).terms().toarray(), np.hstack(expected))
    assert len(choose_vocabulary(collection, train, data(max_vocabulary=1)).words) == 1


def test_a_word_of_one_document_and_its_copies_is_at_most_a_hash_and_only_if_it_is_letters():
    secret = "gale swordfish 4111111111111111 ada@mail.example hunter2"
    collection = collect([secret, secret.upper(), "gale 4111111111111112 swordfishes"])
    terms = choose_vocabulary(collection, np.arange(3), data())
    assert (terms.words, sorted(terms.ngrams)) == (("gale",), ["<gal", "ale>", "gale"])
    bag = terms.fit(collection, np.arange(3), 1.0)
    blank = bag.read(collect([*secret.split(), "swordtail"])).is_blank()
    assert blank.tolist() == [False, False, True, True, True, True]
    assert not choose_vocabulary(collection, np.arange(3), data(hash_rare_words=False)).hashes


def test_documents_that_share_no_word_are_refused():
    with pytest.raises(UserError, match="No word is in two different training documents"):
        choose_vocabulary(collect(["gale", "gale", "frost"]), np.arange(3), data())


@pytest.mark.parametrize(
    ("found", "plain"),
    [
        ("thun\u00adder\u200bstorm \u200fgale\u2060", "thunderstorm gale"),
        ("\ufb02ood o\ufb03ce", "flood office"),
        ("\uff27\uff30\uff35\uff0d\uff12", "gpu-2"),
        ("e\u00ad\u0301te\u0301", "été"),
        ("\uff76\uff9e\uff7d \u2f08", "ガス 人"),
        ("Acme™ note¹ ❤\ufe0f", "acme note"),
    ],
)
def test_typesetting_makes_no_other_word(found, plain):
    assert tokenise(fold(found)) == tokenise(plain)


def test_a_turkish_capital_i_keeps_its_word():
    assert tokenise("İl İSTANBUL") == tokenise("il istanbul") == ["il", "istanbul"]
    assert tokenise("İl", "english") == ["i\u0307l"]  # as the vocabularies of stored runs have it


def test_copies_up_to_case_and_spacing_stay_on_one_side():
    texts = [f"straße {number} nord" for number in range(50)]
    copies = [
        *texts,
        *(text.upper() for text in texts),
        *(f" {t}".replace(" ", "\t ") for t in texts),
    ]
    collection = Collection.from_documents((Document(text, "a") for text in copies), "any")
    rows = collection.split_rows(data())
    assert [len(set(own % 50)) for own in rows.values()] == [36, 4, 10]
    assert [len(own) for own in rows.values()] == [108, 12, 30]


def test_a_vocabulary_file_is_read_as_typed(tmp_path):
    (path := tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfGale \r\n\r\nfr\xc2\xadost\r\ngale")
    assert given_words(data(vocabulary=str(path)), None) == ["gale", "frost"]
    path.write_text("gale 12\n")
    with pytest.raises(UserError, match="one word a line"):
        given_words(data(vocabulary=str(path)), None)


@pytest.fixture
def small_news(tmp_path, empty_cache):
    for number, (label, text) in enumerate(ROWS):
        folder = (
            tmp_path / "unpacked" / f"20news-bydate-{'train' if number < 21 else 'test'}" / label
        )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_text(f"From: x\nSubject: s\n\n{text}", encoding="latin-1")
    shutil.make_archive(tmp_path / "packed" / "20news-bydate", "gztar", tmp_path / "unpacked")
    return tmp_path


def test_newsgroups_are_the_same_packed_or_not_and_are_checked_by_count(small_news, monkeypatch):
    with pytest.raises(UserError, match="21 train examples, not 11,314"):
        load_collection(data(name="news20"), small_news / "packed")
    monkeypatch.setitem(corpora.NEWS20.counts, "train", 21)
    monkeypatch.setitem(corpora.NEWS20.counts, "test", 9)
    packed, unpacked = (
        load_collection(data(name="news20", keep_headers=False), small_news / form)
        for form in ("packed", "unpacked")
    )
    assert packed.fingerprint == unpacked.fingerprint
    assert sorted(packed.snippets) == sorted(f"s {text}" for _, text in ROWS)


def test_a_tfds_datasets_class_labels_are_read_by_name(tmp_path):
    names = tfds.features.ClassLabel(names=sorted(dict(ROWS)))
    features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "label": names})
    write_tfds(tmp_path, "posts", features, {"train": [{"label": a, "text": b} for a, b in ROWS]})
    collection = load_collection(data(name="tfds:posts"), tmp_path)
    assert sorted(zip(collection.labels, collection.snippets, strict=True)) == sorted(ROWS)


def test_the_real_newsgroups_have_the_published_counts(real_data):
    collection = load_collection(data(name="news20"), real_data)
    assert [len(rows) for rows in collection.split_rows(data()).values()] == [
        10314,
        1000,
        7532,
    ]
    assert len(set(collection.labels)) == 20
    words = given_words(data(vocabulary="glover"), real_data)
    assert len(words) == 2000
    assert set(words) - set(collection.words) == {"athos", "cso", "iastate", "umd"}  # in addresses
