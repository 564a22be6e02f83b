import random
import re

import numpy as np
import pytest

from adv_lm.nmt import stand_ins
from adv_lm.nmt.beam_search import Hypotheses, LengthPenalty
from adv_lm.nmt.data.line_kinds import KINDS
from adv_lm.nmt.stand_ins import STAND_INS, lost_items
from adv_lm.nmt.translator import Translator
from adv_lm.tokenizers.subwords import Subwords

A, B, C = STAND_INS[:3]
PLAIN = Subwords.fit(["one two three."], 300)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("See (https://a.org/B_(c)), or «www.d.io/e?f=1».", "https://a.org/B_(c) www.d.io/e?f=1"),
        ("Ask a.b+c@d.co.uk's owner for x.com, or notes.txt!", "a.b+c@d.co.uk x.com notes.txt"),
        ("访问https://a.cn/x。有%s和{名}，@bob说了35次", "https://a.cn/x %s {名} @bob 35"),
        ("%1$s: %(n)d%% of ${a} in %HOME%\\n{0:.2f}", "%1$s %(n)d ${a} %HOME% \\n {0:.2f}"),
        ("Set max_2_size or __init__ :smile:, as:in:this", "max_2_size __init__ :smile:"),
        ("<b>Go</b><br/> if a<b or c>d", "<b> </b> <br/>"),
        ("👩‍🚀🇩🇪🇫🇷 1️⃣ 👍🏽", "👩‍🚀🇩🇪🇫🇷 1️⃣ 👍🏽"),
        ("1,250.5km, $99 or ٤٠, 50%ige, 30%d'eau", "1250.5 99 40 50 30"),
        ("e.g. p.ex. u.s.a. wait...no, C# [Music] R&amp;D am 3.mai", ""),
    ],
)
def test_items_are_found_without_the_punctuation_around_them(text, items):
    assert lost_items(text, "") == set(items.split())
    assert not lost_items(text, text)


@pytest.mark.parametrize(
    ("source", "translation", "lost"),
    [
        ("12,500 or 2.5 or 2500", "2 500 ou 12\u202f500 ou 2,5", ""),
        ("in 2019", "२०१९ में", ""),
        ("2 men on May 3rd, 2021", "Zwei Männer am 3. Mai 2021", ""),
        ("the 3rd, at 3:30 pm", "der dritte, um 15.30 Uhr", ""),
        ("50 million", "5000万", ""),
        ("1914-1918", "de 1914 à 1918", ""),
        ("bus 42 on the beach", "Bus 44 am Strand", "42"),
        ("bus 318 at 3 pm", "Bus 31 um 15 Uhr", "318"),
        ("um 15.30 Uhr", "at 3:30 p.m.", ""),
        ("98.6", "986", "98.6"),
        ("bus 7", "Bus 77", "7"),
        ("bus 7", "7 Bus 7", "7"),
        ("%s and %s, {a}", "{a}: %s", "%s"),
        ("{firstName}", "{firstname}", "{firstName}"),
    ],
)
def test_an_item_is_lost_unless_it_is_there_as_often_or_rightly_rewritten(
    source, translation, lost
):
    assert lost_items(source, translation) == set(lost.split())


def test_restoring_undoes_masking_for_any_mixture_of_items():
    chance = random.Random(0)
    parts = ["a.org", "%s", "1", "38", "2.5", "<b>", "🙂", "dog", "狗", ".", " ", ", ", A, C]
    for _ in range(200):
        text = " ".join("".join(chance.choices(parts, k=chance.randrange(60))).split())
        originals = stand_ins.choose_stand_ins(text, "")
        assert stand_ins.restored(stand_ins.masked(text, originals), originals) == text


def test_lost_items_get_stand_ins_before_kept_ones_and_rewritten_ones_get_none():
    kept = " ".join(f"{{a{n}}}" for n in range(30))
    assert stand_ins.choose_stand_ins(f"{kept} %s", kept)[A] == "%s"
    assert stand_ins.choose_stand_ins("2 men, 5 %s", "Zwei Männer, 5") == {A: "%s", B: "5"}


def test_a_restored_item_does_not_run_into_its_neighbour():
    originals = {A: "a.org/b", B: "30", C: "%s"}
    assert stand_ins.restored(f"{A}-Seite {B}er ({C})", originals) == "a.org/b -Seite 30er (%s)"
    assert stand_ins.restored(f"im{A} 1{B} {C}en", originals) == "im a.org/b 1 30 %s en"


def test_a_date_is_one_stand_in_and_a_decimal_number_two():
    originals = stand_ins.choose_stand_ins("2021-03-25: $98.6", "")
    assert originals == {A: "2021-03-25", B: "98", C: "6"}


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("%s wins $250.", "gewinnt.", "%s gewinnt $250."),
        ("Go home. 🙂", "Geh heim.", "Geh heim. 🙂"),
        ("%s %d", "", "%s %d"),
        ("%s sees the %s", "%s sieht den", "%s sieht den %s"),
        ('<a id="x"> {b} go home', '<a id="x"> geh heim', '<a id="x"> {b} geh heim'),
        ('so {b} <a id="x"> go home', '<a id="x"> geh heim', '{b} <a id="x"> geh heim'),
        ("Ask {a} now!", "现在问！", "现在问 {a}！"),
        ("2 men, 1,500 dogs", "Zwei Männer, 1 500 Hunde", "Zwei Männer, 1 500 Hunde"),
    ],
)
def test_a_dropped_item_is_put_in_by_its_place_in_the_source(source, translation, expected):
    assert stand_ins.completed(source, translation) == expected


def test_a_training_pair_gets_the_same_stand_ins_on_both_sides_for_what_both_have():
    pair, chance = (
        ("2 men pay 1,000,000 to %s", "%s bekommt 1.000.000 von zweien"),
        random.Random(0),
    )
    pairs = [stand_ins.masked_pair(pair, chance) for _ in range(100)]
    for source, target in pairs:
        *digits, name = re.fullmatch("2 men pay (.+),(.+),(.+) to (.+)", source).groups()
        assert target == f"{name} bekommt {'.'.join(digits)} von zweien"
    assert set(STAND_INS) <= set("".join(source for source, _ in pairs))


def test_each_stand_in_is_one_new_subword():
    subwords = stand_ins.with_stand_ins(PLAIN)
    assert subwords.tokens == [*PLAIN.tokens, *STAND_INS]
    assert [subwords.tokens[i] for i in subwords.encode([f"one{A}{B}"])[0][-3:-1]] == [A, B]
    assert (stand_ins.has_stand_ins(subwords), stand_ins.has_stand_ins(PLAIN)) == (True, False)


@pytest.fixture
def translate(monkeypatch):
    """Translates a line with a function in the model's place. Also returns what that was given."""

    def run(line, model, kinds=KINDS, language="en", lowercase=False, has_stand_ins=True):
        subwords, seen = Subwords(stand_ins.with_stand_ins(PLAIN).model, lowercase), []

        def search(self, sources, beams, results):
            texts = [subwords.decode(ids) for ids in sources]
            seen.extend(texts)
            found = subwords.encode([model(text) for text in texts])
            hypotheses = [Hypotheses(np.array([ids]), np.zeros(1)) for ids in found]
            return dict(zip(sources, hypotheses, strict=True))

        monkeypatch.setattr(Translator, "_search", search)
        penalty = LengthPenalty(0.0, 1.0)
        translator = Translator((), (), subwords, language, 64, 9.0, penalty, has_stand_ins)
        return translator.translate([line], kinds, 1, 1)[0][0].text, seen

    return run


def garbler(text):
    return text.replace("8", "88").replace("name", "Name").replace(".", ",")


def test_a_lost_item_comes_back_in_the_layout_that_the_model_gives(translate, capsys):
    line = "{name} has 98.6 and {name} 40"
    assert translate(line, garbler)[0] == "{name} has 98,6 and {name} 40"
    assert translate(line, garbler, has_stand_ins=False) == (garbler(line), [line])
    assert translate("only 2.5", garbler) == ("only 2,5", ["only 2.5"])
    assert not capsys.readouterr().err


def test_only_the_sentence_that_lost_an_item_is_tried_again_and_it_is_not_split_anew(translate):
    line = "Nimm 40 mit! Wir sind am 28. Mai da!"
    text, seen = translate(line, lambda text: text.replace("8", "88"), set(), "de")
    assert (text, seen[2:]) == (line, [f"Wir sind am {A}. Mai da!"])


def test_an_address_longer_than_a_piece_and_a_lower_cased_placeholder_come_back_whole(
    translate, capsys
):
    line = f"see https://a.org/{'xy' * 80} for {{Name}} {B}"
    assert translate(line, str, lowercase=True)[0] == line
    assert not capsys.readouterr().err


def test_no_stand_in_reaches_the_user(translate):
    assert translate("one 318 two", lambda text: f"{garbler(text)} {A}{C}")[0] == "one 318 two"
    assert translate("one", lambda text: f"{C} {text}")[0] == "one"
