import io
import unicodedata

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from adv_core import UserError
from adv_lm.tokenizers.subwords import Subwords, tidy
from tests.adv_lm.nmt.conftest import SPLITS

SUBWORDS = Subwords.fit([text for pair in SPLITS["train"] for text in pair], 360, False)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")))
def test_any_text_comes_back_from_its_subwords(text):
    (ids,) = SUBWORDS.encode([text])
    assert ids.index(SUBWORDS.eos_id) == len(ids) - 1
    assert SUBWORDS.decode(ids) == tidy(text)


TURKISH = ["İyi bir gün", "iyi İzmir", "bir İl"] * 5
HAN = [chr(0x4E00 + n) for n in range(2000)]


def plain_sentencepiece(texts, vocab_size):
    """The model that stored runs hold."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=0.9999,
        normalization_rule_name="identity",
        unk_id=0,
        eos_id=1,
        bos_id=2,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize("texts", [TURKISH, HAN[:100], [*TURKISH, "long " * 2000]])
def test_a_corpus_that_fits_gives_sentencepieces_own_model(texts):
    assert Subwords.fit(iter(texts), 360).model == plain_sentencepiece(texts, 360)


def test_lower_case_text_without_a_dotted_i_gives_sentencepieces_own_subwords():
    model = plain_sentencepiece(["ein tag", "eine nacht"], 360)
    assert Subwords.fit(["Ein Tag", "Eine Nacht"], 360, True).model.startswith(model)


@pytest.mark.parametrize("vocab_size", [261, 262, 360, 2000])
def test_more_characters_than_subwords_are_spelled_in_bytes(vocab_size):
    texts = ["".join(HAN[n : n + 8]) for n in range(0, 2000, 8)] + ["the cat"] * 50
    subwords = Subwords.fit(iter(texts), vocab_size)
    assert len(subwords) <= vocab_size
    assert [subwords.decode(ids) for ids in subwords.encode(texts)] == texts
    assert vocab_size < 360 or {"▁the", "▁cat"} <= set(subwords)


@pytest.mark.parametrize(
    "text", ["the cat " * 9000, "天气很好" * 20_000, "".join(HAN) * 2], ids=len
)
def test_a_corpus_of_only_long_lines_is_learned(text):
    subwords = Subwords.fit([text, ""], 360)
    (ids,) = subwords.encode([text])
    assert subwords.decode(ids) == tidy(text)
    assert len(ids) < len(text.encode())


@pytest.mark.parametrize(
    ("texts", "size", "message"), [(["a"], 260, "above 260"), ([" "], 360, "No")]
)
def test_what_cannot_be_learned_is_refused(texts, size, message):
    with pytest.raises(UserError, match=message):
        Subwords.fit(texts, size)


def test_a_dotted_capital_i_is_lower_cased_to_i(tmp_path):
    Subwords.fit(TURKISH, 300, lowercase=True).save(tmp_path)
    subwords = Subwords.load(tmp_path, lowercase=True)
    assert subwords.encode(["İyi İZMİR"]) == subwords.encode(["iyi izmir"])
    assert "\u0307" not in "".join(subwords)


@pytest.mark.parametrize("texts", [TURKISH, ["no such letter in it"]])
def test_a_stored_model_keeps_pythons_lower_case(texts):
    subwords = Subwords(plain_sentencepiece(map(str.lower, texts), 300), lowercase=True)
    assert subwords.decode(*subwords.encode(["İyi"])) == "i\u0307yi"


def test_of_all_white_space_only_typographic_spaces_come_back():
    for space in filter(str.isspace, map(chr, range(0x3001))):
        (ids,) = SUBWORDS.encode([f"eins{space}?"])
        expected = space if unicodedata.category(space) == "Zs" else " "
        assert SUBWORDS.decode(ids) == f"eins{expected}?"
