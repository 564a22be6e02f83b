import numpy as np
import pytest

from adv_lm.nmt.data.line_kinds import common_kinds, load_kinds, save_kinds, wordless_kind
from adv_lm.nmt.data.pairs import Pairs
from adv_lm.tokenizers.subwords import Subwords
from tests.adv_lm.nmt.conftest import SPLITS

WORDS = SPLITS["train"][:200]
DIGITS = [(str(1000 + 37 * number), english) for number, (_, english) in enumerate(WORDS)]
TWO_SENTENCES = [
    (f"Es sind {de}. Das reicht.", f"There are {en}. That will do.") for de, en in WORDS
]
TEXTS = {
    "numbers": ["1984", "9,99 €", "00:01:02,500 --> 00:01:04,000", "+43 (1) 555", "٣٤", "½"],
    "addresses": [
        "https://a.example/Bär?x=1",
        "www.a.example",
        "a.example/help.",
        "<Jo.Lee+1@a.example>",
        "mailto:jo@a.example",
    ],
    "symbols": ["* * *", "👩‍🔬", "ℹ️", "♪", "%d", "%1$s: %(name)s", "{user}"],
    None: [
        "Ja",
        "a",
        "z.B.",
        "3 Äpfel",
        "1984年",
        "Siehe a.example",
        "请写信给jo@a.example",
        "5 %ig",
    ],
}


@pytest.mark.parametrize(("kind", "text"), [(kind, x) for kind, own in TEXTS.items() for x in own])
def test_only_a_text_with_no_word_has_a_wordless_kind(kind, text):
    assert wordless_kind(text) == kind


@pytest.mark.parametrize(
    ("more", "trained", "kinds"),
    [
        (DIGITS[:20], 220, {"numbers"}),
        (TWO_SENTENCES[:20], 220, {"sentences"}),
        (DIGITS[:1] + TWO_SENTENCES[:1], 202, set()),
        (TWO_SENTENCES, 200, set()),  # they are left out of training
        ([(digits, digits) for digits, _ in DIGITS], 400, set()),
    ],
)
def test_a_kind_counts_if_it_is_often_translated_in_training(more, trained, kinds, tmp_path):
    splits = {"train": WORDS + more, "valid": DIGITS, "test": TWO_SENTENCES}
    pairs = Pairs.write(tmp_path, splits, "pairs", "distinct")
    assert common_kinds(pairs, np.arange(trained), "de") == kinds


@pytest.mark.parametrize(("pairs", "kinds"), [(WORDS + DIGITS[:1], set()), (DIGITS, {"numbers"})])
def test_a_run_with_no_record_is_judged_by_its_subwords(pairs, kinds, tmp_path):
    subwords = Subwords.fit([text for pair in pairs for text in pair], 400)
    assert load_kinds(tmp_path, subwords) == kinds
    save_kinds(tmp_path, frozenset({"sentences"}))
    assert load_kinds(tmp_path, subwords) == {"sentences"}
