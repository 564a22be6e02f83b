import gzip
import unicodedata

import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st

from adv_core import UserError, load_config
from adv_core.data.text import read_lines, zstd
from adv_lm.language.data import builders, corpora
from adv_lm.language.data.corpora import sample_lines
from adv_lm.language.data.sources import load_text
from adv_lm.tokenizers.words import Words
from tests.adv_core.data.formats import write_tfds
from tests.support import sentences

CLEAN = "".join(f"{line}\n" for line in sentences(60))


def load(path="", data_dir=None, **keys):
    data = load_config("lm").data
    data.update(path=str(path), tokenizer="words", **keys)
    return load_text(data, data_dir)


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def words(text, *splits):
    return [text.words[index] for split in splits for index in text.splits[split].values]


SAME = {
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "joined files with marks": "\ufeff" + CLEAN.replace("\n", "\n\ufeff", 2),
    "no final newline": CLEAN[:-1],
    "spacing": CLEAN.replace(" ", " \t\u00a0").replace("\n", "  \n"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    **{f"inner {ord(c):x}": CLEAN.replace(" ", c) for c in "\r\x85\u2028\f"},
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_users_save_it_equals_the_clean_one(form, tmp_path):
    clean = load(written(tmp_path / "clean.txt", CLEAN))
    in_order = load(tmp_path / "clean.txt", hold_out="tail")
    assert words(in_order, "train", "valid", "test") == CLEAN.replace("\n", " <eos> ").split()
    assert load(written(tmp_path / "other.txt", SAME[form])).fingerprint == clean.fingerprint


@given(
    lines=st.lists(st.lists(st.text("aé,<", min_size=1), max_size=4), max_size=6),
    space=st.text(" \t\r\x85\u2028\f", min_size=1, max_size=3),
    end=st.sampled_from(["\n", "\r\n"]),
    form=st.sampled_from(["NFC", "NFD"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_lines_are_read_back_word_for_word(lines, space, end, form, encoding, tmp_path_factory):
    content = unicodedata.normalize(form, "".join(space.join(line) + end for line in lines))
    path = written(tmp_path_factory.mktemp("text") / "a.txt", content.encode(encoding))
    assert [line.split() for line in read_lines(path)] == lines


@pytest.mark.parametrize(("ending", "compress"), [("GZ", gzip.compress), ("zst", zstd.compress)])
def test_compressed_text_is_read_to_its_last_part_and_a_cut_one_is_refused(
    ending, compress, tmp_path
):
    packed = compress(CLEAN.encode()[:99]) + compress(CLEAN.encode()[99:])
    clean = load(written(tmp_path / "a.txt", CLEAN))
    assert load(written(tmp_path / f"a.txt.{ending}", packed)).fingerprint == clean.fingerprint
    for damaged in (packed[:-20], CLEAN):
        with pytest.raises(UserError, match=rf"Cannot read .*cut\.{ending}"):
            load(written(tmp_path / f"cut.{ending}", damaged))


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_never_guessed(encoding, tmp_path):
    path = written(tmp_path / "old.txt", CLEAN.encode(encoding))
    with pytest.raises(UserError, match=r"old\.txt is not UTF-8.*data\.encoding"):
        load(path)
    clean = load(written(tmp_path / "clean.txt", CLEAN))
    assert load(path, encoding=encoding).fingerprint == clean.fingerprint


def test_a_file_whose_only_line_ends_are_carriage_returns_is_refused(tmp_path):
    with pytest.raises(UserError, match="lone"):
        load(written(tmp_path / "a.txt", CLEAN.replace("\n", "\r")))


def test_utf16_that_is_also_valid_utf8_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"not UTF-8.*line 1 holds a NUL"):
        load(written(tmp_path / "a.txt", "plain words\n".encode("utf-16-le") * 50))


@pytest.mark.parametrize("content", ["", "\n \n\t\n", "\ufeff"])
def test_a_file_without_words_is_refused(content, tmp_path):
    with pytest.raises(UserError, match=r"a\.txt has no words"):
        load(written(tmp_path / "a.txt", content))


def test_a_held_out_split_of_empty_lines_is_refused(tmp_path):
    with pytest.raises(UserError, match="Remove its empty lines"):
        load(written(tmp_path / "a.txt", CLEAN + "\n" * 2000), hold_out="tail")


def test_one_long_line_is_split_by_tokens(tmp_path):
    text = load(written(tmp_path / "a.txt", " ".join(map(str, range(199)))), hold_out="tail")
    assert [len(text.splits[split].values) for split in ("train", "valid", "test")] == [180, 10, 10]
    assert words(text, "valid")[0] == "180"


@pytest.mark.parametrize(
    "names",
    [
        "train valid test",
        "Train.TXT Validation.TXT Test.TXT",
        "ptb.train.txt ptb.valid.txt ptb.test.txt",
        "wiki.train.tokens wiki.valid.tokens wiki.test.tokens",
        "latest_train.txt latest-dev.txt latest_test.txt",
    ],
)
def test_a_folder_is_read_by_its_files_names(names, tmp_path):
    for name, content in zip(names.split(), ["a b\n\n", "b zebra\n", "c"], strict=True):
        written(tmp_path / name, content)
    written(tmp_path / "._train.txt", b"\xff")
    written(tmp_path / "README", "notes")
    text = load(tmp_path)
    assert words(text, "train") == ["a", "b", "<eos>", "<eos>"]
    valid = text.stream("valid", Words.from_counts(text.counts("train")))
    assert (valid[:].tolist(), valid.unknown) == ([3, 1, 0], 1)


def test_ids_are_memory_mapped_and_follow_changes_to_the_file(tmp_path):
    first = load(written(tmp_path / "a.txt", CLEAN))
    assert isinstance(first.splits["train"].values.base, np.memmap)
    assert words(load(written(tmp_path / "a.txt", "T" + CLEAN[1:])), "train")[0][0] == "T"


@pytest.mark.parametrize("is_tokenised", [True, False])
def test_the_sample_is_prose_in_which_no_line_repeats(is_tokenised):
    lines = sample_lines(is_tokenised)
    assert len(set(lines)) == len(lines)
    assert load().counts("train")["the"] > 1000


@pytest.fixture
def small_ptb(tmp_path, empty_cache):
    for seed, split in enumerate(["train", "valid", "test"]):
        written(tmp_path / "ptb" / f"ptb.{split}.txt", "\n\n".join(sentences(40, seed)))
    return tmp_path


def test_a_copy_of_a_named_corpus_is_checked_by_its_counts(small_ptb):
    with pytest.raises(UserError, match=r"ptb\.train\.txt has \d+ tokens, not 929,589"):
        load(name="ptb", data_dir=small_ptb)


def test_a_builder_keeps_lines_in_order_and_prints_nothing(small_ptb, monkeypatch, capsys):
    direct = load(small_ptb / "ptb")
    counts = tuple(len(ids.values) for ids in direct.splits.values())
    monkeypatch.setitem(corpora.PUBLISHED, "ptb", corpora.Published(counts, 10_000))
    with pytest.raises(UserError, match="different words, not 10,000"):
        load(name="ptb", data_dir=small_ptb)
    published = corpora.PUBLISHED["ptb"]._replace(tokens=counts, vocab_size=len(direct.words))
    monkeypatch.setitem(corpora.PUBLISHED, "ptb", published)
    assert load(name="ptb", data_dir=small_ptb).fingerprint == direct.fingerprint
    assert capsys.readouterr().out == ""


def test_the_builders_have_the_corporas_names():
    assert (builders.Ptb.name, builders.Wikitext2.name) == ("ptb", "wikitext2")


def test_a_prepared_tfds_dataset_is_read_by_field(tmp_path):
    features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
    write_tfds(tmp_path, "notes", features, {"train": [{"text": line} for line in sentences(40)]})
    text = load(name="tfds:notes", data_dir=tmp_path, hold_out="tail")
    assert [record for split in text.splits for record in text.examples(split)] == sentences(40)
    with pytest.raises(UserError, match=r"no field 'body'\. Choose among text"):
        load(name="tfds:notes", data_dir=tmp_path, text_column="body")


def test_an_unprepared_tfds_dataset_gives_the_command_that_prepares_it(tmp_path):
    with pytest.raises(UserError, match="tfds build lm1b --file_format=array_record"):
        load(name="tfds:lm1b", data_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "tokens", "size"),
    [
        ("ptb", [929_589, 73_760, 82_430], 10_000),
        ("wikitext2", [2_088_628, 217_646, 245_569], 33_278),
    ],
)
def test_the_real_corpora_have_the_published_counts(name, tokens, size, real_data):
    text = load(name=name, data_dir=real_data)
    assert [len(text.splits[split].values) for split in ("train", "valid", "test")] == tokens
    assert len(Words.from_counts(text.counts("train"))) == size
