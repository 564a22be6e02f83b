import itertools
import random
import string

import numpy as np
import pytest

from adv_docgan import duplicates
from adv_docgan.duplicates import near_copies, similarity


def made_up_words(count, chooser):
    return ["".join(chooser.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def jaccard(first, second):
    own, other = ({f" {x} "[i : i + 5] for i in range(len(x) - 2)} for x in (first, second))
    return len(own & other) / len(own | other)


def test_the_groups_are_those_that_comparing_every_pair_gives():
    chooser = random.Random(0)
    texts = [made_up_words(20, chooser) for _ in range(60)]
    texts += [words[: 11 + n % 9] + made_up_words(2, chooser) for n, words in enumerate(texts)]
    texts = [" ".join(words) for words in texts]
    every = {(a, b): jaccard(texts[a], texts[b]) for a, b in itertools.combinations(range(120), 2)}
    expected = [{a: 1, b: pytest.approx(x)} for (a, b), x in every.items() if x >= 0.7]
    assert 15 < len(expected) < 45
    assert near_copies(texts, 0.7) == expected


def test_signatures_estimate_the_similarity_within_the_binomial_error():
    chooser, errors = random.Random(0), []
    for _ in range(200):
        words = made_up_words(24, chooser)
        first, second = " ".join(words[:20]), " ".join(words[4:])
        agreement = np.mean(duplicates._signature(first) == duplicates._signature(second))
        errors.append(agreement - jaccard(first, second))
    assert abs(np.mean(errors)) < 0.01
    assert np.std(errors) < 1.15 * (2 / 9 / 128) ** 0.5


def test_texts_of_one_shingle_have_signatures_of_their_own():
    assert len({duplicates._signature(str(n)).tobytes() for n in range(100, 1000)}) == 900


@pytest.mark.parametrize(
    ("text", "copy", "other"),
    [
        ("OK", "ok!", "no"),
        ("Where is the key to the bicycle shed?", "where is the key to the bicycle shde", "Where?"),
        (
            "明天早上八点在图书馆门口集合出发",
            "明天早上九点在图书馆门口集合出发",
            "明天早上图书馆不开门",
        ),
        (
            "あしたの朝、図書館の前に集合します",
            "あしたの朝 図書館の前に集合しますね",
            "図書館は休みです",
        ),
        ("พรุ่งนี้เช้าเจอกันที่หน้าห้องสมุด", "พรุ่งนี้เช้าเจอกันที่หน้าห้องสมุดนะ", "พรุ่งนี้ห้องสมุดปิด"),
        ("bene\ufb01\u00adciary \uff30IN", "beneficiary pin", "beneficial pen"),
    ],
)
def test_short_texts_in_any_script_find_their_copies(text, copy, other):
    assert [list(x) for x in near_copies(["", text, other, "?!", copy, ""], 0.7)] == [[1, 4]]


@pytest.mark.parametrize("texts", [[], [""], ["one"]])
def test_too_few_texts_have_no_groups(texts):
    assert near_copies(texts, 0.7) == []


def test_two_long_texts_are_not_copies_for_having_the_same_short_runs():
    chooser = random.Random(0)
    first, second = ("".join(chooser.choices("etaoin ", k=60_000)) for _ in range(2))
    assert jaccard(first, second) > 0.7
    assert similarity(first, second) < 0.5
    assert similarity(first, first[:-3000]) > 0.9


def test_a_template_gives_few_pairs_and_hides_no_copy():
    chooser = random.Random(0)
    template = " ".join(made_up_words(30, chooser))
    texts = [" ".join([template, *made_up_words(9, chooser)]) for _ in range(500)]
    pairs = duplicates._candidates(np.stack([*map(duplicates._signature, texts)]), 0.7)
    assert np.mean([jaccard(texts[0], text) for text in texts]) > 0.6
    assert len(pairs) <= 32 * len(texts)
    assert [list(x) for x in near_copies([*texts, texts[7][:-9]], 0.7)] == [[7, 500]]


def test_many_copies_make_one_group():
    texts = [f"your parcel is waiting at the depot by the old mill, slot {n}" for n in range(2000)]
    assert [len(group) for group in near_copies(texts, 0.7)] == [2000]
