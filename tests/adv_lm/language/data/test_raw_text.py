import collections
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adv_core import UserError, load_config
from adv_lm.language.data.held_out import split_long_text
from adv_lm.language.data.sources import input_stream, load_text
from adv_lm.language.data.text import RawText
from adv_lm.tokenizers.byte_pairs import BytePairs
from tests.support import sentences

CLEAN = "".join(f"  {line}\t{n}\n\n" for n, line in enumerate(sentences(60)))


def load(path, content, **keys):
    path.write_bytes(content.encode())
    data = load_config("lm").data
    data.update(path=str(path), **keys)
    return load_text(data, None)


def decoded(text):
    return {split: text.decode(store.values) for split, store in text.splits.items()}


@pytest.mark.parametrize(
    "content",
    [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"), unicodedata.normalize("NFD", CLEAN)],
    ids=["clean", "Windows", "decomposed"],
)
def test_the_splits_are_the_file_with_its_spacing(content, tmp_path):
    splits = decoded(load(tmp_path / "a.txt", content, hold_out="tail"))
    assert splits["train"] + splits["valid"] + splits["test"] == CLEAN


@pytest.mark.parametrize("rule", ["blocks", "tail"])
@given(st.lists(st.text("aé語🙂 ", min_size=1, max_size=300), min_size=1, max_size=30))
def test_holding_out_loses_nothing_and_cuts_no_character(rule, tmp_path_factory, lines):
    text = RawText.write(tmp_path_factory.mktemp("text"), {"train": [lines]})
    parts = split_long_text(text, rule, "record")
    splits = {split: "".join(map(text.decode, own)) for split, own in parts.items()}
    assert collections.Counter("".join(splits.values())) == collections.Counter(
        "\n".join(lines) + "\n"
    )


def test_one_line_without_spaces_is_split_in_proportion(tmp_path):
    line = "".join(chr(0x4E00 + n * n % 4999) for n in range(20_000))
    splits = decoded(load(tmp_path / "a.txt", line))
    assert [len(splits[name]) for name in ("valid", "test")] == pytest.approx([1000] * 2, 0.05)


@pytest.mark.parametrize("content", ["", " \n\t\n\u3000\n"])
def test_a_file_of_white_space_is_refused(content, tmp_path):
    with pytest.raises(UserError, match="no words"):
        load(tmp_path / "a.txt", content)


@pytest.mark.parametrize("has_records", [False, True])
def test_a_long_text_has_the_tokens_that_it_would_have_in_one_piece(has_records):
    lines = [f"{line}  {n} 語" for n, line in enumerate(sentences(25_000))]
    text, tokenizer = "\n".join(lines), BytePairs.fit(lines[:200], 400).for_corpus(has_records)
    assert len(text.encode()) > 2**20
    stream = input_stream([text], load_config("lm").data, tokenizer)
    assert stream[:].tolist() == tokenizer.encode([text])[0]


def test_subwords_are_learned_from_the_training_text_alone_and_are_few_for_a_short_one(tmp_path):
    data, numbers = load_config("lm").data, [f"{n} {n}" for n in range(1000)]
    text = RawText.write(tmp_path, {"train": [numbers], "test": [["zebra"] * 9999]})
    tokenizer = text.fit_tokenizer(data)
    assert len(tokenizer.encode(["zebra"])[0]) == 6
    assert 300 < len(tokenizer) < 500
    data.update(subwords=280, max_vocabulary=260)
    assert len(text.fit_tokenizer(data)) == 280
