"""Scores in any script, and without case against the published procedure with Moses."""

import pytest
from sacrebleu.metrics import BLEU
from sacremoses import MosesTokenizer

from adv_lm.scoring import Scorer, choose_tokenizer

# Pairs of a translation, as a cased system would write it, and its reference.
PAIRS = {
    "en": [
        ("Thanks very much. This is an honor.", "Thank you so much. It is a great honor."),
        ("Mr. Smith saw Dr. Jones there.", "Mr. Smith met Dr. J. Jones in St. Louis."),
        ("No. It's No. 5 in the U.S. now.", "No. It's No. 5 in the U.S. since the 1990's."),
        ('Well... "R&D" is <long-term>. Yes.', 'Well... "R&D" is a <long-term> [bet]. Yes.'),
    ],
    "de": [
        ("Danke sehr. Über die Straße geht es.", "Vielen Dank. Über die Straße geht es nicht."),
        ("Dr. Weiß kam am 3. Mai zum Anti-Doping-Test.", "Prof. Weiß kam am 3. Mai zum EU-Test."),
    ],
}


def lower(texts):
    return [text.lower() for text in texts]


@pytest.mark.parametrize("moses", ["tokenised", "split_compounds"])
@pytest.mark.parametrize("language", PAIRS)
def test_exact_output_scores_100_without_case(language, moses):
    references = [reference for _, reference in PAIRS[language]]
    references += ["Pears, plums etc. and so on, etc. And İZMIR, ΟΔΟΣ. &AMP; it’s a con. Yes."]
    scores = Scorer(language, lowercase=True, moses=moses).score(lower(references), references)
    assert [scores[name] for name in ("bleu", "chrf", "tokenised_bleu")] == pytest.approx([100] * 3)


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("language", PAIRS)
def test_tokenised_bleu_is_that_of_the_published_procedure(language, lowercase):
    moses, (ours, references) = MosesTokenizer(language), zip(*PAIRS[language], strict=True)
    sides = [[moses.tokenize(x, return_str=True) for x in side] for side in (ours, references)]
    expected = BLEU(lowercase, force=True, tokenize="none").corpus_score(sides[0], sides[1:]).score
    scorer = Scorer(language, lowercase, moses="tokenised")
    scores = scorer.score(lower(ours) if lowercase else ours, references)
    assert scores["tokenised_bleu"] == pytest.approx(expected)


def test_a_curly_apostrophe_counts_as_straight_as_in_iwslt14():
    scorer = Scorer("en", lowercase=True, moses="tokenised")
    scores = scorer.score(["it's a great honor."], ["It’s a great honor."])
    assert scores["tokenised_bleu"] == pytest.approx(100)


CHINESE, JAPANESE, THAI = "今天的天气很好。", "今日はいい天気ですね。", "วันนี้อากาศดีมาก"
UNSPACED = [(code, CHINESE) for code in ("zh", "ZH", "zh-CN", "zh_Hans", "zho_Hant", "tgt")]
UNSPACED += [("ja", JAPANESE), ("ja-JP", JAPANESE), ("th", THAI), ("target", THAI)]
UNSPACED += [("km", "ថ្ងៃនេះអាកាសធាតុល្អ"), ("my", "ဒီနေ့ရာသီဥတုကောင်းတယ်"), ("bo", "དེ་རིང་གནམ་གཤིས་ཡག")]


@pytest.mark.parametrize(("language", "text"), UNSPACED)
def test_exact_output_scores_100_in_a_script_without_spaces(language, text):
    scores = Scorer(language, moses="tokenised").score([text], [text])
    assert [scores[name] for name in ("bleu", "chrf", "tokenised_bleu")] == pytest.approx([100] * 3)


@pytest.mark.parametrize("code", ["zh", "ZH", "zh-CN", "zh_Hans", "de", "en-US"])
def test_the_tokeniser_is_sacrebleus_choice(code):
    assert (
        choose_tokenizer(code, ["A name, 北京."])
        == BLEU(trg_lang=code[:2].lower()).tokenizer_signature
    )


@pytest.mark.parametrize("language", ["ja", "ko"])
def test_mecab_is_used_if_installed_and_else_the_signature_shows_char(language, monkeypatch):
    module = f"sacrebleu.tokenizers.tokenizer_{language}_mecab"
    monkeypatch.setattr(f"{module}.MeCab", None)
    assert "|tok:char|" in Scorer(language).score([JAPANESE], [JAPANESE])["bleu_signature"]
    monkeypatch.setattr(f"{module}.Tokenizer{language.title()}Mecab.__init__", lambda _: None)
    monkeypatch.setattr(f"{module}.Tokenizer{language.title()}Mecab.signature", lambda _: "")
    assert choose_tokenizer(language, []) == f"{language}-mecab"


def test_a_named_tokeniser_is_kept():
    assert "|tok:13a|" in Scorer("zh", tokenizer="13a").score(["好"], ["好"])["bleu_signature"]


def test_the_bootstrap_uses_the_languages_tokeniser():
    found = Scorer("zh-CN").compare([CHINESE] * 9, ["今天的天气不好。"] * 9, [CHINESE] * 9)
    assert 0 < found["bleu"] < 100
    assert found["bleu"] + found["bleu_difference"] == pytest.approx(100)
    assert "|tok:zh|" in found["bleu_signature"]


@pytest.mark.parametrize("ours", ["iyi bir gün izmir'de", "İyi bir gün İzmir'de".lower()])
def test_a_dotted_capital_i_matches_its_lower_case(ours):
    scorer, references = Scorer("tr", lowercase=True, moses="tokenised"), ["İyi bir gün İzmir'de"]
    ours, references = [f"{ours} geçti"], [f"{references[0]} geçti"]
    scores = scorer.score(ours, references)
    assert [scores[name] for name in ("bleu", "chrf", "tokenised_bleu")] == pytest.approx([100] * 3)
    assert "case:lc" in scores["bleu_signature"]
    assert scorer.compare(ours, ours, references)["bleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("ours", "others", "metrics"),
    [
        (["a b c d"] * 20, ["a b c d"] * 20, ["bleu", "chrf"]),
        (["x"] * 20, ["y"] * 20, ["bleu", "chrf"]),  # both score 0
        (["a b c d x"] * 20, ["a b c d y"] * 20, ["bleu", "chrf"]),
        (["a b c d e", "x"] * 10, ["x", "a b c d e"] * 10, ["bleu", "chrf"]),
        (["a b c d ex"] * 20, ["a b c d y"] * 20, ["bleu"]),
        (["abcde"] * 20, ["a b c d e"] * 20, ["chrf"]),
        (["a b c d e"], ["x"], ["bleu", "chrf"]),
    ],
)
def test_only_equal_scores_or_a_lone_sentence_get_a_p_value_of_one(ours, others, metrics):
    found = Scorer("en").compare(ours, others, ["a b c d e"] * len(ours))
    assert [name for name in ("bleu", "chrf") if found[f"{name}_p_value"] == 1] == metrics
