import re

import numpy as np
import pytest
from scipy import stats

from adv_core.analysis.comparison import _summarise
from adv_core.analysis.reporter import Reporter, find_reporter
from adv_core.analysis.verdict import answer, as_plain_text, paired_difference, seeds_needed


def text_of(task, arms, **about):
    """`arms` has each arm's values by metric, one for each seed."""
    runs = {
        name: [dict(zip(metrics, row, strict=True)) for row in zip(*metrics.values(), strict=True)]
        for name, metrics in arms.items()
    }
    comparison = {
        "seeds": list(range(len(next(iter(runs.values()))))),
        "partial": False,
        "arms": {name: {"figures": figures} for name, figures in _summarise(runs).items()},
    }
    return as_plain_text(answer(comparison | about, find_reporter(task) if task else Reporter()))


def test_the_interval_is_students_on_the_paired_differences():
    values, baseline = [91.2, 88.1, 95.0, 90.3], [92.0, 89.5, 95.4, 92.1]
    found, peer = paired_difference(values, baseline), stats.ttest_rel(values, baseline)
    assert found["interval"] == pytest.approx(tuple(peer.confidence_interval()))
    assert found["includes_zero"] is bool(peer.pvalue > 0.05) is False


@pytest.mark.parametrize("effect", [0.4, -1.0, 2.0])
def test_the_seeds_needed_are_the_fewest_that_settle_four_simulated_comparisons_in_five(effect):
    def power(seeds):
        differences = np.random.default_rng(0).normal(effect, size=(100_000, seeds))
        return np.mean(stats.ttest_1samp(differences, 0, axis=1).pvalue < 0.05)

    assert power(seeds_needed(effect) - 1) < 0.802
    assert power(seeds_needed(effect)) > 0.798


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
            "from 100, with a 95% interval of -3.484 to +1.484, and it would take about 10 seeds, "
            "not 3, to settle it.",
        ),
        ([99.0, 101.0], "it would take over 100 seeds, not 2, to settle it."),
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

    text = text_of("translation", {"a": arm(1.0), "b": arm(2.0)}, partial=True, varies_data=True)
    rows = [re.split(r"  +", line) for line in text.splitlines()[-3:]]
    assert [row[0] for row in rows] == [
        "validation BLEU",
        "test chrF",
        "normalised distance to the nearest word, 10th percentile",
    ]
    assert rows[0][1:] == ["1.005", "2.01", "+1.005", "+0.9415 to +1.069", "higher"]
    assert "Only a part of the data" in text
    assert "read different data" in text


def test_perplexities_of_different_vocabularies_are_not_set_side_by_side():
    def arms(*keys):
        return {f"v={n}": {key: [float(n)] for key in ("vocab_size", *keys)} for n in (256, 300)}

    text = text_of("lstm", arms("valid_bits_per_byte", "valid_perplexity", "test_perplexity"))
    assert "bits per byte changes" in text
    assert "perplexity" not in text
    assert text_of("lstm", arms("valid_perplexity")).startswith("We cannot tell which arm")
