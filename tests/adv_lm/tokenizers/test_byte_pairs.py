import random

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from adv_core import UserError
from adv_lm.tokenizers.byte_pairs import BytePairs
from tests.adv_lm.llama.reference import sentencepiece
from tests.support import sentences

TEXTS = [*sentences(50), "नमस्ते दुनिया\n" * 9, "你好，世界。" * 9]
PAIRS, BYTES = BytePairs.fit(TEXTS, 400), BytePairs.fit([], 256)


@given(st.text())
@example("  two  spaces\t\r\n<unk> <eos> <|endoftext|> ▁ \0 🙂\u200d" + " " * 99)
def test_any_text_is_spelled_exactly(text):
    for tokenizer in (PAIRS, BYTES):
        (ids,) = tokenizer.encode([text])
        assert tokenizer.decode(ids) == f"{text}\n"
        assert tokenizer.sizes[ids].sum() == len(text.encode()) + 1
    assert len(ids) == len(text.encode()) + 1


PARTS = [
    "the",
    " tide",
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
    "\x1c",
    ".",
    "é",
    "世界",
    "42",
    "<|endoftext|>",
]


@pytest.mark.parametrize("spans_words", [False, True])
def test_a_corpus_has_the_tokens_that_the_library_gives(spans_words):
    backend = tokenizers.Tokenizer.from_str(PAIRS.for_corpus(True).definition)
    backend.add_tokens(["the tide"] if spans_words else [])
    tokenizer, chooser = BytePairs(backend), random.Random(0)
    for _ in range(50):
        texts = ["".join(chooser.choices(PARTS, k=length)) for length in (0, 1, 5, 20, 20)]
        expected = [one.ids for one in backend.encode_batch(texts)]
        assert [ids.tolist() for ids in tokenizer.encode_corpus(texts)] == expected


def test_it_is_saved_whole_and_learned_the_same_in_any_order(tmp_path):
    with pytest.raises(UserError, match=r"has lost its tokenizer\.json"):
        BytePairs.load(tmp_path)
    PAIRS.save(tmp_path)
    assert BytePairs.load(tmp_path).definition == PAIRS.definition
    assert BytePairs.fit(reversed(TEXTS), 400).definition == PAIRS.definition
    names = (tmp_path / "vocabulary.txt").read_text("utf-8").split()
    assert names == list(PAIRS)
    assert len(set(names)) == len(names)
    (tmp_path / "tokenizer.json").write_text(PAIRS.definition[:99])
    with pytest.raises(UserError, match="damaged"):
        BytePairs.load(tmp_path)


def test_a_word_keeps_its_marks_and_a_line_end_stands_alone():
    assert [PAIRS[token] for token in PAIRS.encode(["नमस्ते दुनिया\n"])[0]] == [
        *("नमस्ते", "▁दुनिया", "<0x0A>", "<0x0A>")
    ]


def test_what_would_drive_a_terminal_is_banned_and_half_a_character_is_dropped():
    assert {BYTES.decode([token]) for token in BYTES.banned} > {"\x1b", "\r", "\0", "\x7f"}
    assert not set(BYTES.encode(["a\té"])[0]) & set(BYTES.banned)
    assert BYTES.decode(BYTES.encode(["aé"])[0][:2]) == "a"


def test_a_tokenizer_that_changes_the_text_is_refused():
    backend = tokenizers.Tokenizer.from_str(PAIRS.definition)
    backend.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(UserError, match="changes characters of 'The"):
        BytePairs(backend).encode(["the", "The"])
    with pytest.raises(UserError, match="not valid Unicode"):
        PAIRS.encode(["\ud800"])


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_tokenizer_in_sentencepieces_style_spells_a_text_after_its_added_space(is_legacy):
    backend, text = sentencepiece(is_legacy), "our  guide counts\n日本 the ti"
    pieces = BytePairs(backend, start_id=1, end_id=2).for_corpus(has_records=True)
    (ids,) = pieces.encode([text])
    assert [pieces.start_id, *ids] == [*backend.encode(text).ids, 2]
    assert pieces.decode(ids[:-1]) == text == pieces.complete("", ids[:-1], has_ended=True)
    assert pieces.sizes[ids].sum() == len(f"{text}\n".encode())
    for prompt in (text, "t", " t", "a</s>t"):
        endings = pieces.endings(prompt)
        assert len(endings[0].last) > 1
        for before, last, _ in endings:
            assert pieces.complete(prompt, [*before, *last[-1:]], False).count(prompt) == 1


def test_a_lines_end_joins_the_token_before_it_where_the_tokenizer_would_join_them():
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({"a": 0, ".": 1, "Ċ": 2, ".Ċ": 3}, [(".", "Ċ")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    assert BytePairs(backend).encode(["a.", "a"]) == [[0, 3], [0, 2]]
