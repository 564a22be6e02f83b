"""Cutting, joining and batching, with a stand-in for the search that copies its source."""

import itertools

import jax
import numpy as np
import pytest

from adv_lm.nmt import translator as module
from adv_lm.nmt.beam_search import Hypotheses, LengthPenalty
from adv_lm.nmt.data.line_kinds import KINDS
from adv_lm.tokenizers.subwords import Subwords

SUBWORDS = Subwords.fit(["one two three.", "天气很好。"], 300)


@pytest.fixture
def batches(monkeypatch):
    """The source tokens of each batch that is decoded."""
    seen = []

    def copy(model, layout, search, whole, rows):
        seen.append(np.asarray(rows["source"][0]))
        tokens_BS = np.where(seen[-1] == 0, SUBWORDS.eos_id, seen[-1])
        found = Hypotheses(tokens_BS[:, None], np.zeros((len(tokens_BS), 1)))
        return jax.device_put((found, np.zeros(len(tokens_BS), bool)))

    monkeypatch.setattr(module, "_decode", copy)
    return seen


def sources(batches):
    return {SUBWORDS.decode(row[row > 0]) for batch in batches for row in batch if row.any()}


def copier(max_length=16):
    return module.Translator((), (), SUBWORDS, "en", max_length, 2.0, LengthPenalty(0.0, 1.0))


@pytest.mark.parametrize(("sentence", "space"), [("天气很好。", ""), ("घर।", " "), ("one.", " ")])
def test_each_sentence_of_a_long_line_is_encoded_as_if_alone(sentence, space, batches):
    line = space.join([sentence] * 20)
    assert copier().translate([line], KINDS, 1, 1)[0][0].text == line
    (ids,) = SUBWORDS.encode([sentence])
    assert [row[row > 0].tolist() for batch in batches for row in batch if row.any()] == [ids]


@pytest.mark.parametrize("line", ["雪国列车" * 20, "one two three " * 20 + "one"])
@pytest.mark.parametrize("max_length", [14, 15, 16])
def test_a_long_sentence_is_cut_between_words_or_characters(line, max_length, batches):
    assert copier(max_length).translate([line], KINDS, 1, 1)[0][0].text == line
    assert max(np.count_nonzero(row) for batch in batches for row in batch) <= max_length


def test_a_long_sentence_is_cut_at_a_semicolon_first(batches):
    copier(24).translate(["one two; " + "one " * 22], KINDS, 1, 1)
    assert "one two;" in sources(batches)


@pytest.mark.parametrize(
    ("line", "kinds", "translated"),
    [
        ("One. Two.", set(), {"One.", "Two."}),
        ("One. Two.", {"sentences"}, {"One. Two."}),
        ("One. 🙂", set(), {"One."}),
        ("one\xa0two", set(), {"one two"}),
        ("12\xa0€", set(), set()),
        ("12", {"numbers"}, {"12"}),
        ("🙂", {"numbers", "sentences"}, set()),
        ("🙂", KINDS, {"🙂"}),
    ],
)
def test_the_model_gets_only_lines_of_kinds_it_knows(line, kinds, translated, batches, capsys):
    ((found,),) = copier().translate([line], kinds, 1, 1)
    assert sources(batches) == translated
    assert found.text == (line.replace("\xa0", " ") if translated else line)
    assert not capsys.readouterr().err


def test_n_best_of_several_sentences_are_the_best_of_all_combinations(monkeypatch):
    words = ["one", "two", "three"]
    scores = {"A!": [-1.0, -1.3, -9.0], "B!": [-2.0, -2.5, -np.inf], "C!": [-0.1, -0.2, -1.2]}
    found = {
        tuple(SUBWORDS.encode([source])[0]): Hypotheses(SUBWORDS.encode(words), np.array(own))
        for source, own in scores.items()
    }
    monkeypatch.setattr(module.Translator, "_search", lambda *_: found)
    (ours,) = copier().translate(["A! B! C! 🙂"], set(), 3, 3)
    choices = itertools.product(*(zip(words, own, strict=True) for own in scores.values()))
    best = sorted(choices, key=lambda choice: -sum(score for _, score in choice))[:3]
    for translation, choice in zip(ours, best, strict=True):
        texts, own = zip(*choice, strict=True)
        assert translation == (" ".join([*texts, "🙂"]), pytest.approx(np.mean(own)))


def test_warnings_count_from_the_first_line(batches, capsys):
    copier().translate(["one", "one. " * 20], KINDS, 1, 1, first_line=41)
    assert "line 42: over 16 subwords" in capsys.readouterr().err


def test_a_lone_line_needs_no_full_batch_thread_or_copy_of_the_weights(batches, monkeypatch):
    translator = copier()
    translator.translate(["one"], KINDS, 1, 1)
    monkeypatch.setattr(module.threads, "ThreadPoolExecutor", None)
    monkeypatch.setattr(module, "Layout", None)  # which putting the weights on devices begins with
    translator.translate(["two"], KINDS, 1, 1)
    assert len(batches[-1]) == len(module.backend.devices()) * module._QUEUE


@pytest.mark.parametrize(("short", "shapes"), [(20, {32, 128}), (300, {16, 32, 128})])
def test_each_source_is_in_one_queue_and_a_few_short_ones_need_no_shape_of_their_own(short, shapes):
    given = [(index,) * length for index, length in enumerate([100, 20, 20, *[9] * short])]
    queues = list(module._queues(given, beams=5, devices=1))
    assert {queue.length for queue in queues} == shapes
    assert sorted(source for queue in queues for source in queue.sources) == given
    assert all(len(queue.sources) <= module._QUEUE * queue.rows for queue in queues)
