"""The launchers, against stand-ins for gcloud and for the program that they start."""

import ast
import os
import re
import runpy
import subprocess
import sys
import time
import tomllib

import pytest

from tests.support import ROOT

# As gcloud does, it makes up to 10 attempts while ssh ends with status 255. ssh does so when the
# connection fails or drops, when the command does, and when a signal kills the command.
_GCLOUD = f"""#!{sys.executable}
import os, subprocess, sys
command, fault = sys.argv[-1].removeprefix("--command="), os.environ["FAULT"]
for attempt in range(10):
    if attempt == 0 and fault == "refused":
        continue
    shell = subprocess.Popen([os.environ["REMOTE_SHELL"], "-c", command])
    if attempt == 0 and fault == "dropped":
        while not os.path.exists("advtext/starts") and shell.poll() is None:
            os.sched_yield()
    elif 0 <= shell.wait() < 255:
        sys.exit(shell.returncode)
sys.exit(255)
"""


@pytest.fixture(params=["sh", "bash"])
def launch(request, tmp_path):
    """Launches a shell script as the program. Gives the status and the number of starts so far."""

    def run(program, *options, fault=""):
        scripts = {
            "gcloud": _GCLOUD,
            "advtext/.venv/bin/python": f"#!/bin/sh\necho >>starts\n{program}\n",
        }
        for name, script in scripts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(script)
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.defpath}", "TMPDIR": str(tmp_path), "FAULT": fault}
        command = [sys.executable, ROOT / "launch" / "tpu_pod.py", "pod", "--zone=z", *options]
        done = subprocess.run(
            [*command, "--", "--config=lm"],
            cwd=tmp_path,
            env=env | {"REMOTE_SHELL": request.param},
            capture_output=True,
            timeout=60,
        )
        if options:
            time.sleep(0.5)  # for programs that were left to start in the background
        starts = tmp_path / "advtext" / "starts"
        return done.returncode, len(starts.read_text()) if starts.exists() else 0

    return run


@pytest.mark.parametrize(
    ("program", "status"),
    [("kill -TERM $$", 143), ("kill -KILL $$", 137), ("exit 255", 1), ("exit 2", 2), ("", 0)],
)
def test_a_run_that_has_ended_is_not_started_again(launch, program, status):
    assert launch(program) == (status, 1)


def test_a_dropped_connection_starts_no_second_run_and_is_no_success(launch):
    assert launch("sleep 0.3", fault="dropped") == (1, 1)


def test_a_dropped_connection_starts_no_second_run_with_a_log(launch):
    assert launch("sleep 0.3", "--log=log", fault="dropped") == (0, 1)


def test_a_connection_that_was_refused_is_tried_again(launch):
    assert launch("", fault="refused") == (0, 1)


def test_the_same_command_launches_again(launch):
    assert [launch(""), launch("")] == [(0, 1), (0, 2)]


def test_a_missing_checkout_fails_even_with_a_log(launch):
    status, starts = launch("", "--log=log", "--checkout=missing")
    assert status != 0
    assert starts == 0


def test_the_pods_launcher_needs_no_syntax_or_annotation_past_python_3_8():
    path = ROOT / "launch" / "tpu_pod.py"
    ast.parse(path.read_text(), feature_version=(3, 8))
    annotations = runpy.run_path(str(path))["remote_command"].__annotations__
    assert all(isinstance(x, str) for x in annotations.values())  # `str | None` is never evaluated


def test_a_slurm_job_asks_for_cpus_memory_and_time_by_one_option_each():
    # sbatch reads no directive after the first command.
    header = re.split(r"(?m)^[^#\n]", (ROOT / "launch" / "slurm.sh").read_text())[0]
    asked = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=(\S+)$", header))
    kinds = {name for name in asked if name.startswith(("cpus", "mem", "time"))}
    assert kinds == {"cpus-per-task", "mem", "time"}
    assert int(asked["cpus-per-task"]) > 1


def test_each_cuda_version_has_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    assert (extras["cuda"], extras["cuda12"]) == (["jax[cuda13]"], ["jax[cuda12]"])
