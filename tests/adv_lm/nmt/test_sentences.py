import time

import pytest

from adv_lm.nmt.data.line_kinds import wordless_kind
from adv_lm.nmt.sentences import join_sentences, split_sentences

SPACED = [
    ("en", ["It is 3.5 km to a.example.", "Really?!", 'He said "go."', "(Fine.)", "Yes; no"]),
    ("en", ["Mr. Ito met J. R. Lee at 5 p.m. Monday.", "See https://a.example/b?C=1 on ASP.NET."]),
    ("de", ["Dr. Kern kam am 3. Tag, z. B. mit ca. 5 Leuten.", "2 Hunde bellen.", "🙂"]),
    ("DE_at", ["Sie feiert den 80. Geburtstag bzw. Namenstag.", "Gut."]),
    ("de", ["Er sagt: „Geh.", "Lauf.“", "„Wer?“ fragt sie.", "« Va. »", "Gut."]),
    ("de", ["dr. kern kocht.", "ein kind lacht ."]),
    ("de", ["ein Hund bellt .", "ein Kind lacht ."]),
    ("fr", ["M. Roux vient\xa0?", "«\xa0Oui.\xa0»", "Bien\u202f!"]),
    ("el", ["Τι κάνεις;", "Καλά."]),
    ("question", ["Dr. Lee came.", "We left."]),
    ("auto", ["Dr. Lee came.", "We left."]),
    ("hi", ["यह घर है।", "वह दूर है॥", "ठीक"]),
    ("ar", ["كيف حالك؟", "یہ گھر ہے۔", "نعم"]),
    ("hy", ["Սա տուն է։", "Այո։"]),
    ("am", ["ይህ ቤት ነው።", "ደህና ነህ፧", "አዎ"]),
    ("km", ["នេះជាផ្ទះ។", "ဒါအိမ်ပါ။", "འདི་ཁང་པ་རེད།", "ok"]),
    ("ko", ["날씨가 좋다.", "「가자」"]),
]
UNSPACED = [
    ("zh-CN", ["天气很好。", "他说：“走吧！”", "“真的？！”", "好"]),
    ("ja", ["「行こう。」", "３．５キロだ．", "はい｡", "OK。"]),
]


@pytest.mark.parametrize(
    ("language", "sentences", "space"), [(*x, " ") for x in SPACED] + [(*x, "") for x in UNSPACED]
)
def test_sentences_are_split_and_joined_as_their_script_writes(language, sentences, space):
    assert split_sentences(space.join(sentences), language) == sentences
    assert join_sentences(sentences) == space.join(sentences)


def test_a_forgotten_space_still_ends_a_sentence():
    found = split_sentences("It ended in 2020.A Ph.D student ran Console.WriteLine there.", "en")
    assert found == ["It ended in 2020.", "A Ph.D student ran Console.WriteLine there."]


def test_korean_keeps_its_space_after_a_wide_bracket():
    assert join_sentences(["「가자」", "좋다."]) == "「가자」 좋다."


@pytest.mark.parametrize("unit", ["很远。", "a", "1.", ".", '"', "%("])
def test_a_huge_line_takes_no_quadratic_time(unit):
    line, start = unit * 200_000 + ". Ja", time.process_time()
    split_sentences(line, "de")
    wordless_kind(line)
    assert time.process_time() - start < 5
