import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adv_lm.language.data.text import Stream
from adv_lm.language.data.windows import TrainingWindows, evaluation_windows


def counting(tokens):
    """The stream 1, 2, 3, ..., where each input is its target less one, `<eos>` being 0."""
    return Stream(np.arange(tokens), 1 + np.arange(tokens, dtype=np.int32))


def real(windows, name):
    return np.concatenate([window[name][window["weights"] > 0] for window in windows])


def epoch_of(windows, epoch):
    steps = range(windows.first_step(epoch), windows.first_step(epoch + 1))
    return [windows.batch_at(step) for step in steps]


@given(tokens=st.integers(1, 300), columns=st.integers(1, 20), length=st.integers(1, 30))
def test_evaluation_counts_every_token_once(tokens, columns, length):
    windows = list(evaluation_windows(counting(tokens), columns, length))
    assert sorted(real(windows, "targets")) == list(range(1, tokens + 1))
    assert np.all(real(windows, "inputs") == real(windows, "targets") - 1)


@given(
    tokens=st.integers(50, 900),
    columns=st.integers(1, 10),
    length=st.integers(5, 40),
    variable=st.booleans(),
    shuffle=st.booleans(),
)
def test_an_epoch_reads_every_column_once_in_order(tokens, columns, length, variable, shuffle):
    batches = epoch_of(TrainingWindows(counting(tokens), columns, length, variable, shuffle, 0), 2)
    height, rows = tokens // columns, [batch.rows for batch in batches]
    read = np.hstack([batch.rows["targets"][:, : batch.shared["length"]] for batch in batches])
    assert sorted(real(rows, "targets")) == list(range(1, height * columns + 1))
    assert np.all(real(rows, "inputs") == real(rows, "targets") - 1)
    assert np.all(np.diff(read) % height == 1)
    assert [batch.shared["reset"] for batch in batches] == [True] + [False] * (len(batches) - 1)


def test_window_lengths_follow_the_published_mixture_in_six_shapes():
    batches = epoch_of(TrainingWindows(counting(300_000), 1, 70, True, False, 0), 0)[:-1]
    lengths = np.array([batch.shared["length"] for batch in batches])
    assert np.mean(lengths < 52) == pytest.approx(0.05, abs=0.012)
    assert lengths[lengths < 52].mean() == pytest.approx(34.5, abs=1)  # lengths are rounded down
    assert lengths[lengths >= 52].mean() == pytest.approx(69.5, abs=0.3)
    assert lengths[lengths >= 52].std() == pytest.approx(5, abs=0.3)
    assert {batch.rows["inputs"].shape[1] for batch in batches} == {40, 65, 70, 75, 80, 90}
    assert [batch.rate_scale for batch in batches] == list(lengths / 70)


def test_the_last_window_keeps_its_drawn_rate_only_where_lengths_vary():
    def last_batches(variable):
        windows = TrainingWindows(counting(2107), 1, 70, variable, False, 0)
        return [windows.batch_at(windows.first_step(epoch) - 1) for epoch in range(1, 201)]

    cut = last_batches(True)
    assert np.mean([batch.shared["length"] for batch in cut]) == pytest.approx(35, abs=5)
    assert np.mean([batch.rate_scale for batch in cut]) == pytest.approx(1, abs=0.04)
    assert {batch.rate_scale for batch in last_batches(False)} == {7 / 70}


def test_a_batch_depends_only_on_the_seed_and_the_step():
    def targets(seed, steps):
        windows = TrainingWindows(counting(500), 3, 20, True, True, seed)
        return [windows.batch_at(step).rows["targets"].tolist() for step in steps]

    assert targets(0, range(40)) == targets(0, reversed(range(40)))[::-1]
    assert targets(0, [39]) != targets(1, [39])


@pytest.mark.parametrize("shuffle", [False, True])
def test_partial_shuffle_rotates_each_column_anew_each_epoch(shuffle):
    windows = TrainingWindows(counting(4000), 4, 20, False, shuffle, 0)
    starts = {s % 1000 for e in range(2) for s in epoch_of(windows, e)[0].rows["targets"][:, 0]}
    assert len(starts) == (8 if shuffle else 1)


@pytest.mark.parametrize("groups", [1000, 7])
def test_records_are_whole_and_in_a_new_order_each_epoch(groups, monkeypatch):
    monkeypatch.setattr("adv_lm.language.data.windows._MAX_GROUPS", groups)
    monkeypatch.setattr("adv_lm.data.store.BLOCK", 16)
    ends = np.cumsum(np.random.default_rng(0).integers(1, 9, 45))
    stream = dataclasses.replace(counting(ends[-1] + 3), ends=ends)

    def order(epoch, seed=0, shuffle=True):
        batches = epoch_of(TrainingWindows(stream, 1, 10, False, shuffle, seed), epoch)
        inputs, targets = (real([b.rows for b in batches], x) for x in ("inputs", "targets"))
        assert inputs.tolist() == [0, *targets[:-1]]
        assert sorted(targets) == list(range(1, len(stream) + 1))
        assert np.isin(targets[:-1][np.diff(targets) != 1], ends).all()
        return tuple(targets)

    assert len({order(0), order(1), order(1, seed=1), order(1, shuffle=False)}) == 4
    assert order(1) == order(1)
    assert order(1, shuffle=False) == tuple(range(1, len(stream) + 1))


def test_the_plan_of_a_trillion_tokens_has_no_table():
    stream = Stream(np.broadcast_to(np.uint8(1), 10**12), np.arange(2))
    windows = TrainingWindows(stream, 4, 10, False, True, 0)
    assert windows.epoch_at(windows.first_step(1000) - 1) == 999
    assert windows.batch_at(windows.first_step(1000)).rows["targets"].shape == (4, 10)


@pytest.mark.parametrize("tokens", [90, 5000])
def test_variable_lengths_are_those_that_stored_runs_drew(tokens):
    random = np.random.default_rng([7, 2])
    random.integers(tokens // 3, size=(3, 1))
    means = np.where(random.random(tokens // 3 // 5 + 1) < 0.05, 35, 70)
    drawn = random.normal(means, 5).astype(int).clip(5, 90)
    batches = epoch_of(TrainingWindows(counting(tokens), 3, 70, True, False, 7), 2)
    assert [round(70 * batch.rate_scale) for batch in batches] == drawn[: len(batches)].tolist()
