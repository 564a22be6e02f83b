import pickle
import shutil
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import normalize

from adv_core import UserError, load_config, load_run, train
from adv_core.cli import main
from adv_docgan import AdversarialDocumentModel
from adv_docgan.pretrained import Pretrained
from tests.adv_docgan.conftest import labelled_texts, write_csv
from tests.support import assert_close

TEXTS = [f"{text} number {number}" for number, (_, text) in enumerate(labelled_texts(300))]


class Weights(np.ndarray):
    """As much of a tensor as a fingerprint needs."""

    detach = cpu = contiguous = numpy = np.ndarray.copy


class FakeModel(list):
    """A sum of the vectors of three-letter tokens. Like a real one, it drops what does not fit."""

    prompts, default_prompt_name, max_seq_length = {}, None, 40
    encoded: list[str]

    def __init__(self, folder):
        self.table = np.load(Path(folder, "weights.npy"))
        self.tokenizer = SimpleNamespace(tokenize=self.tokenize, get_vocab=dict)

    @staticmethod
    def tokenize(text, verbose=True):
        return [word[i : i + 3] for word in text.split() for i in range(0, len(word), 3)]

    def float(self):
        return self

    def named_parameters(self):
        return [("table", self.table.view(Weights))]

    def encode(self, texts, show_progress_bar=True):
        self.encoded += filter(None, texts)
        tokens = (self.tokenize(text)[: self.max_seq_length - 2] for text in texts)
        rows = ([zlib.crc32(token.encode()) % 500 for token in own] for own in tokens)
        return normalize([self.table[own].sum(axis=0) for own in rows])


def write_model(folder, seed=0):
    folder.mkdir(exist_ok=True)
    np.save(folder / "weights.npy", np.float32(np.random.default_rng(seed).normal(size=(500, 24))))
    return str(folder)


@pytest.fixture
def encoded(monkeypatch, empty_cache):
    """Puts the fake in the library's place, and lists what it encodes."""
    library = SimpleNamespace(SentenceTransformer=FakeModel)
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    monkeypatch.setattr(FakeModel, "encoded", [], raising=False)
    return FakeModel.encoded


@pytest.fixture
def folder(encoded, tmp_path):
    return write_model(tmp_path / "model")


def test_a_text_of_any_length_is_read_whole_in_pieces_that_fit(folder, encoded):
    model = Pretrained(folder)

    @given(st.text("ab 猫\n", min_size=1, max_size=90), st.integers(1, 40))
    def check(start, repeats):
        text = f"{start * repeats}{' z' * 50}"
        encoded.clear()
        model.encode([text])
        assert "".join(encoded) == text
        assert max(len(FakeModel.tokenize(piece)) for piece in encoded) <= 38

    check()


def test_a_long_texts_vector_is_the_mean_of_its_pieces_and_a_blank_one_has_zeros(folder):
    model, halves = Pretrained(folder), ["ant " * 30, "bee " * 30]
    whole, blank = model.encode(["".join(halves), " \n"])
    assert whole @ normalize(model.encode(halves).sum(axis=0)[None])[0] > 0.999
    assert not blank.any()
    assert model.encode([]).shape == (0, 24)


def test_each_text_is_encoded_once_even_after_an_interruption(folder, encoded, monkeypatch):
    def interrupted(self, texts, **keywords):
        if encoded:
            raise KeyboardInterrupt
        return encode(self, texts)

    encode = FakeModel.encode
    with monkeypatch.context() as patch:
        patch.setattr(FakeModel, "encode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            Pretrained(folder).encode(TEXTS)
    vectors = Pretrained(folder).encode(TEXTS + TEXTS[::-1])
    assert sorted(encoded) == sorted(TEXTS)
    assert_close(vectors, FakeModel(folder).encode(TEXTS + TEXTS[::-1]))


def test_the_cache_holds_no_text_and_serves_no_other_model_or_damaged_file(folder, empty_cache):
    expected = Pretrained(folder).encode(TEXTS)
    cut, flipped = empty_cache.rglob("*.npz")
    assert b"number" not in cut.read_bytes()
    cut.write_bytes(cut.read_bytes()[:-99])
    content = bytearray(flipped.read_bytes())
    content[-999] ^= 1
    flipped.write_bytes(content)
    np.testing.assert_array_equal(Pretrained(folder).encode(TEXTS), expected)
    write_model(Path(folder), seed=1)
    assert_close(Pretrained(folder).encode(TEXTS), FakeModel(folder).encode(TEXTS))


def test_a_missing_extra_or_encoder_is_refused_with_its_cure(
    encoded, tiny_documents, tmp_path, monkeypatch
):
    config = tiny_documents("adm_encoder", model__encoder="no/such")
    with pytest.raises(UserError, match=r"(?s)model.encoder=no/such.*Give the folder"):
        train(config, tmp_path / "run")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match=r"pip install .*\[encoders\]"):
        train(config, tmp_path / "run")
    with pytest.raises(UserError, match="no variant :autoencoder"):
        load_config("adm_encoder:autoencoder")


@pytest.mark.slow
def test_a_run_and_its_pickle_know_their_encoder_by_content_and_hold_no_text(
    folder, encoded, tiny_documents, tmp_path, monkeypatch
):
    texts, workdir = [*TEXTS, "the hive's password is qwzx9174"], tmp_path / "run"
    table = write_csv(tmp_path / "texts.csv", [["text"], *zip(texts)])
    monkeypatch.chdir(tmp_path)
    train(tiny_documents("adm_encoder", model__encoder="model", data__path=str(table)), workdir)
    monkeypatch.chdir(workdir)
    vectors = load_run(workdir).embed(texts)
    assert sorted(encoded) == sorted(texts)
    assert_close(vectors, load_run(workdir).corpus_vectors)
    assert load_run(workdir).search(texts[7], top=1)[0]["cosine"] == pytest.approx(1, abs=1e-5)
    assert load_run(workdir).embed(["¿?", " "]).any(axis=1).tolist() == [True, False]
    pickled = pickle.dumps(AdversarialDocumentModel.from_run(workdir))
    files = [path.read_bytes() for path in workdir.rglob("*") if path.is_file()]
    assert not any(b"qwzx9174" in content for content in [pickled, *files])

    moved, model = shutil.copytree(folder, tmp_path / "moved"), pickle.loads(pickled)
    write_model(Path(folder), seed=1)
    for embed in (load_run(workdir).embed, model.transform):
        with pytest.raises(UserError, match="not the encoder that the weights were trained with"):
            embed(["hive"])
    assert load_run(workdir).topics()  # which need no encoder
    assert load_run(workdir).evaluate()["half_match"] > 0
    main([f"--workdir={workdir}", f"--config.model.encoder={moved}"])
    for embed in (load_run(workdir).embed, model.set_params(encoder=moved).transform):
        np.testing.assert_array_equal(embed(texts), vectors)


@pytest.mark.slow
def test_the_estimator_takes_an_encoder(folder, encoded):
    model = AdversarialDocumentModel(8, config="adm:tiny", encoder=Path(folder))
    assert model.fit_transform(TEXTS).shape == (300, 8)
    assert sorted(encoded) == sorted(TEXTS)


@pytest.mark.slow
def test_minilm_gives_its_librarys_vectors_and_reads_to_a_long_texts_end():
    library = pytest.importorskip("sentence_transformers", reason="needs the extra `encoders`")
    name = load_config("adm_encoder").model.encoder
    try:
        theirs = library.SentenceTransformer(name)
    except OSError:
        pytest.skip(f"needs `hf download {name}`")
    ours, short = Pretrained(name), ["My card was stolen.", "猫が好き"]
    assert Pretrained(name).fingerprint == ours.fingerprint
    assert_close(ours.encode(short), theirs.encode(short))
    endings = ["The bishop takes the pawn. ", "Bees make honey in a hive. "]
    long = ["It will rain all day. " * 50 + ending * 40 for ending in endings]
    assert_close(*theirs.encode(long))  # the library stops before they differ
    cosines = ours.encode(long) @ ours.encode(endings).T
    assert cosines.diagonal().min() > np.fliplr(cosines).diagonal().max() + 0.2
