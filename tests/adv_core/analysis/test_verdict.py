import re

import numpy as np
import pytest
from scipy import stats

from adv_core.analysis.comparison import _summarise
from adv_core.analysis.reporter import Reporter, find_reporter
from adv_core.analysis.verdict import answer, as_plain_text, paired_difference


def text_of(task, arms, mismatches=(), **about):
    """`arms` has each arm's values by metric, one for each seed, and None where it diverged."""
    runs = {
        name: [dict(zip(metrics, row, strict=True)) for row in zip(*metrics.values(), strict=True)]
        for name, metrics in arms.items()
    }
    runs = {name: [{} if None in x.values() else x for x in own] for name, own in runs.items()}
    comparison = {
        "seeds": list(range(len(next(iter(runs.values()))))),
        "partial": False,
        "mismatches": mismatches,
        "arms": {
            name: {"figures": figures, "diverged": [n for n, x in enumerate(runs[name]) if not x]}
            for name, figures in _summarise(runs, mismatches).items()
        },
    }
    return as_plain_text(answer(comparison | about, find_reporter(task) if task else Reporter()))


def test_the_interval_is_students_on_the_paired_differences():
    values, baseline = [91.2, 88.1, 95.0, 90.3], [92.0, 89.5, 95.4, 92.1]
    found, peer = paired_difference(values, baseline), stats.ttest_rel(values, baseline)
    assert found["interval"] == pytest.approx(tuple(peer.confidence_interval()))
    assert found["includes_zero"] is bool(peer.pvalue > 0.05) is False


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_smallest_difference_is_where_scipys_paired_test_turns_significant(seeds):
    baseline, noise = np.random.default_rng(seeds).normal(size=(2, seeds))
    values = baseline + noise - noise.mean()
    arms = {"a": {"valid_loss": baseline.tolist()}, "b": {"valid_loss": values.tolist()}}
    smallest = float(re.search(r"could have shown is (\S+)\.", text_of("", arms))[1])
    for shift in (-smallest, smallest):
        assert stats.ttest_rel(values + shift, baseline).pvalue == pytest.approx(0.05, rel=5e-3)


@pytest.mark.parametrize(
    ("values", "sentence"),
    [
        (
            [97.9, 98.0, 98.1],
            "The adversary helps: validation perplexity changes by -2 (-2.0%) from 100, with a 95% "
            "interval of -2.248 to -1.752, so these 3 seeds settle it.",
        ),
        (
            [101.9, 102.0, 102.1],
            "The adversary hurts: validation perplexity changes by +2 (+2.0%) from 100, with a 95% "
            "interval of +1.752 to +2.248, so these 3 seeds settle it.",
        ),
        (
            [98.0, 99.0, 100.0],
            "We cannot tell what the adversary does: validation perplexity changes by -1 (-1.0%) "
            "from 100, with a 95% interval of -3.484 to +1.484, and the smallest difference that "
            "these 3 seeds could have shown is 2.484.",
        ),
        ([99.0, 101.0], "these 2 seeds could have shown is 12.71."),
        ([90.0], "from 100, but one seed gives no interval, so run 3 seeds or more."),
        ([100.0, 100.0], "validation perplexity is the same with every seed."),
    ],
)
def test_the_answer_opens_with_one_sentence(values, sentence):
    arms = {"off": {"valid_perplexity": [100.0] * len(values)}, "on": {"valid_perplexity": values}}
    first = text_of("lstm", arms, varies_adversary=True).splitlines()[0]
    assert first.endswith(sentence)
    assert first.startswith("The adversary" if "seeds settle it" in sentence else "We cannot tell")


@pytest.mark.parametrize(
    ("task", "key", "better"),
    [
        ("lstm", "valid_bits_per_byte", "k=Low"),
        ("translation", "valid_bleu", "k=High"),
        ("documents", "valid_precision.0.0002", "k=High"),
        ("documents", "valid_half_match", "k=High"),
        ("", "valid_loss", "k=Low"),
    ],
)
def test_the_best_arm_on_validation_data_comes_first(task, key, better):
    means = {"k=Mid": 2.0, "k=Low": 1.0, "k=High": 3.0}
    arms = {name: {key: [x, 1.01 * x], "test_loss": [-x, -x]} for name, x in means.items()}
    first, second, *_ = text_of(task, arms).splitlines()
    assert first.startswith(f"Setting {better} in place of k=Mid helps: validation ")
    assert " hurts: " in second


def test_the_details_have_plain_names_and_leave_out_what_never_differs():
    def arm(x):
        varying = ["valid_bleu", "test_chrf", "diversity.normalised.nearest_distance.p10"]
        return {key: [x, 1.01 * x] for key in varying} | {"adversary_share": [0.0, 0.0]}

    text = text_of("translation", {"a": arm(1.0), "b": arm(2.0)}, partial=True)
    rows = [re.split(r"  +", line) for line in text.splitlines()[-3:]]
    assert [row[0] for row in rows] == [
        "validation BLEU",
        "test chrF",
        "normalised distance to the nearest word, 10th percentile",
    ]
    assert rows[0][1:] == ["1.005", "2.01", "+1.005", "+0.9415 to +1.069", "higher"]
    assert "Only a part of the data" in text


def arms_with(*keys):
    return {f"v={n}": {key: [n, 1.01 * n] for key in keys} for n in (256, 300)}


def test_only_what_is_one_measure_gets_a_verdict_or_a_row():
    arms = arms_with("valid_bits_per_byte", "valid_perplexity", "test_perplexity")
    text = text_of("lstm", arms, [("*_perplexity", "the tokens")])
    assert text.startswith("Setting v=300 in place of v=256 hurts: validation bits per byte")
    assert "Metrics are left out where the arms differ in the tokens." in text
    assert "perplexity" not in text


def test_without_a_common_measure_the_answer_says_why():
    arms = arms_with("valid_perplexity")
    arms["v=300"]["valid_bits_per_byte"] = [1.0, 1.0]
    text = text_of("lstm", arms, [("*_perplexity", "the tokens")])
    assert text.startswith("We cannot tell which arm is better: no validation score is the same")
    assert "Metrics are left out where the arms differ in the tokens." in text
    assert "difference" not in text


@pytest.mark.parametrize(
    ("losses", "opening", "note"),
    [
        ([[2, 2], [None, None], [1, 1]], "Setting 2 in place of 0 helps", "1 diverged with 2 of 2"),
        ([[None, None], [1, 1], [2, 2]], "Setting 2 in place of 1 hurts", "0 diverged with 2 of 2"),
        ([[2, 2], [1, None]], "better: only 0 finished with every seed", "with 1 of 2 seeds (1)"),
        ([[None, 1], [None, None]], "better: no arm finished", "0 diverged with 1 of 2 seeds (0)"),
    ],
)
def test_an_arm_that_diverged_with_any_seed_is_named_and_not_judged(losses, opening, note):
    text = text_of("", {str(n): {"valid_loss": own} for n, own in enumerate(losses)})
    assert opening in text.splitlines()[0]
    assert note in text
    assert len(re.findall("helps|hurts", text)) == len(losses) - 2
