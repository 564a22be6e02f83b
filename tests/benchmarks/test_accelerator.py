import json
import os

import psutil
import pytest

from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator.__main__ import Stage

STUCK = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]).pid, flush=True)
time.sleep(60)
"""


def test_the_stages_fit_in_their_time():
    *others, last = command.stages(command.Path(), is_tiny=False).values()
    assert max(x.seconds for x in (*others, last)) + command._SECONDS_TO_STOP < 8 * 60
    assert sum(x.seconds for x in others) < command._ALL_SECONDS
    assert command._ALL_SECONDS + command._SECONDS_TO_STOP < 25 * 60


def test_a_failed_stage_stops_no_other_and_is_the_only_one_to_run_again(tmp_path, monkeypatch):
    stages = {"bad": Stage(60, ["no_such_module"]), "good": Stage(60, ["this"])}
    monkeypatch.setattr(command, "stages", lambda *_, **__: stages)
    with pytest.raises(SystemExit, match=r"bad \(failed\)\.$"):
        command.main(["--tiny", f"--folder={tmp_path}"])
    found = json.loads((tmp_path / "tiny" / "report.json").read_bytes())["stages"]
    assert "no_such_module" in found["bad"]["last_lines"][-1]
    assert found["good"]["status"] == "passed"

    stages["bad"], stages["good"] = stages["good"], stages["bad"]
    command.main(["--tiny", f"--folder={tmp_path}"])


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_leaves_no_process(tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = command.run(Stage(3, ["stuck"]), environment, tmp_path / "log")
    assert result["status"] == "out of time"
    children = [x for x in psutil.process_iter() if x.pid == int(result["last_lines"][0])]
    _, alive = psutil.wait_procs(children, timeout=1)
    assert all(x.status() == psutil.STATUS_ZOMBIE for x in alive)
