"""Speeds, under a clock that moves only as a pretended device and host would move it."""

import re

import pytest

from adv_core import display, loop, train
from adv_core.workdir import metrics
from adv_docgan.task import DocumentModelling

STEPS_PER_DISPATCH, COMPILING, VALIDATING = 5, 1000, 300


@pytest.mark.parametrize("slowest", ["device", "host"])
def test_speeds_are_those_of_the_steps_however_their_reports_arrive(
    slowest, quick, tmp_path, monkeypatch, capsys
):
    """A step takes a second, so the true speed is the batch size."""
    clock = {"now": 0.0, "device_is_free": 0.0}
    compile_step, validate = loop.Phase.compile, DocumentModelling.validate

    def timed_compile(phase, config):
        dispatch, delays = compile_step(phase, config), [COMPILING]

        def timed_dispatch(state, batches):
            clock["now"] += delays.pop() if delays else 0
            if slowest == "host":
                done = clock["now"] = clock["now"] + len(batches)
            else:
                done = max(clock.values()) + len(batches)
            clock["device_is_free"] = done
            state, fetch = dispatch(state, batches)

            def timed_fetch():
                clock["now"] = max(clock["now"], done)
                return fetch()

            return state, timed_fetch

        return timed_dispatch

    def timed_validate(task, params):
        clock["now"] += VALIDATING
        return validate(task, params)

    monkeypatch.setattr(loop.Phase, "compile", timed_compile)
    monkeypatch.setattr(DocumentModelling, "validate", timed_validate)
    monkeypatch.setattr(DocumentModelling, "results", lambda *_, **__: {})
    monkeypatch.setattr("adv_docgan.data.batches._MAX_STEPS_PER_DISPATCH", STEPS_PER_DISPATCH)
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", -1)
    for module in (metrics, display):
        monkeypatch.setattr(module, "monotonic", lambda: clock["now"])
    for max_steps in (30, 60):  # with a validation every 20
        train(config := quick(max_steps=max_steps, log_every=1), tmp_path)

    true = config.batch_size
    speeds = {x["step"]: x["documents_per_second"] for x in metrics.read_log(tmp_path)}
    compiled = [step for step in speeds if (step - 1) % 30 >= STEPS_PER_DISPATCH]
    assert len(compiled) == 50
    assert max(speeds.values()) == speeds[20] == speeds[40] == speeds[60] == true
    # A slow host reads each report only once it has prepared the next dispatch.
    assert min(speeds[step] for step in compiled) == (true if slowest == "device" else true / 2)
    shown = re.findall(r"([\d,]+) documents/s", capsys.readouterr().err)
    assert max(int(speed.replace(",", "")) for speed in shown) == true
