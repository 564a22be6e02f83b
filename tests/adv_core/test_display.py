import io
import itertools
import re
import sys

import numpy as np
import pytest

from adv_core import display, train


@pytest.mark.parametrize("terminal", [True, False])
def test_speed_and_time_left_show_as_a_bar_or_as_plain_lines(terminal, monkeypatch):
    screen, clock = io.StringIO(), itertools.count(step=30)
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(display, "monotonic", lambda: next(clock))
    progress = display.ProgressDisplay("train", "tokens", step=0, last_step=10)
    for step in (1, 2, 3):
        progress.update(step, last_step=10, loss=4.5, count=60_000)
    display.say("A message redraws the bar.")
    progress.close()
    assert re.search(r"3/10, loss 4\.500, 2,000 tokens/s, 03:30 left", screen.getvalue())
    assert "None" not in screen.getvalue()
    assert ("\r" in screen.getvalue()) == terminal


def test_a_run_of_days_says_so(monkeypatch, capsys):
    clock = itertools.count(step=30)
    monkeypatch.setattr(display, "monotonic", lambda: next(clock))
    progress = display.ProgressDisplay("train", "tokens", step=0, last_step=28_802)
    for step in (1, 2):
        progress.update(step, last_step=28_802, loss=4.5, count=100)
    assert "10 days left" in capsys.readouterr().err


def test_steps_that_arrive_together_do_not_count_as_instant(quick, tmp_path, monkeypatch):
    updates = []
    monkeypatch.setattr(
        display.ProgressDisplay,
        "update",
        lambda _, step, last_step, loss, count: updates.append((step, count)),
    )
    config = quick(max_steps=40)
    train(config, tmp_path)
    steps, counts = zip(*updates, strict=True)
    assert len(steps) < steps[-1] == 40
    assert np.array_equal(counts, config.batch_size * np.diff(steps, prepend=0))


def test_the_first_estimate_comes_once_and_leaves_out_a_later_compilation(monkeypatch, capsys):
    clock = itertools.accumulate(itertools.chain([0, 60, 0.1, 9], itertools.repeat(0.1)))
    monkeypatch.setattr(display, "monotonic", lambda: next(clock))
    progress = display.ProgressDisplay("train", "tokens", step=0, last_step=6000)
    for step in range(1, 50):
        progress.update(step, last_step=6000, loss=4.5, count=100)
    assert capsys.readouterr().err.count("6,000 steps will take about 10 minutes") == 1
