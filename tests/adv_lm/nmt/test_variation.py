import itertools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from adv_lm.data.rows import Examples, TrainingBatches
from adv_lm.data.store import Store
from adv_lm.nmt.capitals import case_rules, learn_with_twins, ordinary_twins, tie_twins
from adv_lm.nmt.stand_ins import STAND_INS, with_stand_ins
from adv_lm.nmt.variation import Variation, partners
from adv_lm.nmt.verbatim import Verbatim
from adv_lm.tokenizers.subwords import Subwords
from tests.adv_lm.data.test_rows import sentences_in

NOUNS = {"dog": "Hund", "man": "Mann", "bird": "Vogel", "teacher": "Lehrer", "bus": "Wagen"}
VERBS = {"runs": "rennt", "sleeps": "schläft", "waits": "wartet", "falls": "fällt"}
PAIRS = [
    (f"The {noun} {verb}.", f"Da {VERBS[verb]} der {NOUNS[noun]}.")
    for noun, verb in itertools.product(NOUNS, VERBS)
] * 5
CHINESE = [(f"{a}{b}。", f"A {x} {y}.") for a, x in zip("狗人鸟", NOUNS, strict=False)
           for b, y in zip("跑睡等落", VERBS, strict=True)] * 5  # fmt: skip


def learned(pairs, size=700, lowercase=False):
    def learn(size):
        return Subwords.fit(itertools.chain(*pairs), size, lowercase)

    return learn_with_twins(learn, [source for source, _ in pairs], size, lowercase)


def pieces(subwords, text):
    return [subwords.tokens[i] for i in subwords.encode([text])[0][:-1]]


def varied(pairs, size=700):
    subwords, chance = learned(pairs, size), random.Random(0)
    variation = Variation(subwords, pairs, 1.0, seed=0)
    chosen = itertools.islice(itertools.cycle(pairs), 600)
    return [variation.vary(subwords.encode(pair), chance) for pair in chosen]


@pytest.mark.parametrize(
    ("ordinary", "capitals"),
    [("the teacher sleeps", "THE TEACHER SLEEPS"), ("iki kız içti", "İKİ KIZ İÇTİ")],
)
def test_capitals_split_into_the_twins_of_the_ordinary_subwords(ordinary, capitals):
    subwords = learned([(ordinary, "zwei")] * 5)
    plain, upper = subwords.encode([ordinary, capitals])
    assert len(upper) == 4
    assert ordinary_twins(subwords, [ordinary])[upper].tolist() == plain
    assert subwords.decode(upper[:-1]) == capitals
    assert case_rules([ordinary])[1](capitals) == ordinary


def test_twins_keep_within_the_size_and_take_no_room_where_there_is_no_case():
    assert len(learned(PAIRS, 320)) == 320
    for pairs, lowercase in ((CHINESE, False), (PAIRS, True)):
        plain = Subwords.fit(itertools.chain(*pairs), 330, lowercase)
        assert learned(pairs, 330, lowercase).tokens == plain.tokens
    assert pieces(learned([("iyi", "gut")], lowercase=True), "İyi") == ["▁iyi"]


def test_each_digit_is_a_subword():
    subwords = learned([("in 2020, ٢٠٢٠", "im 2020")] * 5)
    assert pieces(subwords, "2020 ٢٠") == list("▁2020▁٢٠")


def test_tied_twins_train_as_a_table_of_ordinary_subwords_and_one_offset_would():
    twins, ordinary = np.array([0, 2, 2, 0, 4]), np.array([0, 1, 1, 0, 2])
    aim, start = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    adam = optax.adamw(0.1, weight_decay=0.5)

    def trained(optimizer, params, table_of):
        state = optimizer.init(params)
        for _ in range(4):
            gradients = jax.grad(lambda x: ((table_of(x) - aim) ** 2).sum())(params)
            updates, state = optimizer.update(gradients, state, params)
            params = optax.apply_updates(params, updates)
        return table_of(params)

    is_capitals = np.float32([[0], [1], [0], [1], [0]])
    factors = (jnp.array(start[:3]), jnp.zeros(3))
    expected = trained(adam, factors, lambda x: x[0][ordinary] + is_capitals * x[1])
    table = {"embedding": jnp.array(start[ordinary])}
    found = trained(tie_twins(adam, twins), table, lambda x: x["embedding"])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_partners_are_translations_whatever_the_word_order():
    subwords = learned(PAIRS)
    found = partners(subwords, *zip(*PAIRS, strict=True))
    named = {subwords.tokens[a][1:]: subwords.tokens[b][1:] for a, b in found.items()}
    assert (NOUNS | VERBS).items() <= named.items()


def test_both_sides_get_the_same_items_and_only_the_source_another_case():
    pairs = varied(PAIRS)
    own = "|".join([*NOUNS.values(), *NOUNS, *VERBS, *VERBS.values(), "the", "da", "der"])
    for pair in pairs:
        source, target = (re.sub(rf"(?i)({own})|[\s.]", "", text) for text in pair)
        assert sorted(source) == sorted(target), pair
    assert {(source.upper(), target) for source, target in PAIRS} & set(pairs)
    assert {(source[:-1], target[:-1]) for source, target in PAIRS} & set(pairs)
    tagged = [[re.findall(r"<(\w+)>(\w+)</\1>", text) for text in pair] for pair in pairs]
    words = {(a[0][1].lower(), b[0][1]) for a, b in tagged if len(a) == 1}
    assert {pair for pair in words if pair[0] in NOUNS} == set(NOUNS.items())


def test_some_pairs_get_stand_ins_if_the_subwords_have_them():
    subwords, chance = with_stand_ins(learned(PAIRS)), random.Random(0)
    variation = Variation(subwords, PAIRS, 1.0, seed=0)
    pairs = [variation.vary(subwords.encode(pair), chance) for pair in PAIRS]
    found = [[set(text) & set(STAND_INS) for text in pair] for pair in pairs]
    assert all(source == target for source, target in found)
    assert 10 < sum(bool(source) for source, _ in found) < 50


def test_a_script_without_spaces_gets_items_between_its_words_with_no_space():
    pairs = varied(CHINESE, size=300)  # so that no whole sentence is a subword
    assert ("狗跑", "A dog runs") in pairs
    assert any(
        re.fullmatch(r"[^!-~ ]+\d+[^!-~ ]+", a) and re.search(r"\w \d+ \w", b) for a, b in pairs
    )


def test_the_corpus_own_placeholders_and_addresses_keep_their_case():
    sources = [source for source, _ in varied([("see %s at a.org", "siehe %s auf a.org")] * 5)]
    assert "SEE %s AT a.org" in sources


@pytest.mark.parametrize(
    ("pair", "rewritten"),
    [
        (("1,250 or 2.5", "1 250 ou 2,5"), {",": " ", ".": ","}),
        (("in 2019", "२०१९ में"), dict(zip("0123456789", "०१२३४५६७८९", strict=True))),
    ],
)
def test_made_up_numbers_are_written_as_the_corpus_writes_them(pair, rewritten):
    verbatim, chance = Verbatim([pair]), random.Random(0)
    items = [verbatim.item(chance) for _ in range(500)]
    numbers = [item for item in items if re.fullmatch(r"\d[\d.,]*", item[0])]
    assert len({source for source, target in numbers if source != target}) > 5
    assert all(source.translate(str.maketrans(rewritten)) == target for source, target in numbers)


def test_a_varied_batch_is_full_has_the_usual_shape_and_depends_only_on_seed_and_step():
    subwords = learned(PAIRS)
    source, target = (Store.of(subwords.encode(side)) for side in zip(*PAIRS, strict=True))
    examples = Examples(source=source, target=target)
    batches = TrainingBatches(examples, np.arange(len(PAIRS)), 24, 240, seed=0)

    def targets(seed, steps):
        variation = Variation(subwords, PAIRS, 0.5, seed)
        return [variation.batch_at(batches, step).rows["target"] for step in steps]

    forwards = targets(0, range(20))
    np.testing.assert_array_equal(forwards, targets(0, reversed(range(20)))[::-1])
    assert not np.array_equal(forwards, targets(1, range(20)))
    assert {rows.tokens.shape for rows in forwards} == {batches.batch_at(0).rows["target"][0].shape}
    assert np.mean([rows.weights for rows in forwards]) > 0.85
    sentences = [ids for rows in forwards for ids in sentences_in(rows)]
    assert {ids[-1] for ids in sentences} == {subwords.eos_id}
    assert 0.2 < np.mean([ids not in list(map(list, target)) for ids in sentences]) < 0.5
