"""Two real processes on loopback, which share no folder unless a test links one."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import pytest

from adv_core import UserError, load_run, train
from adv_core.devices import hosts
from tests.models import MODELS, config_of, flags_of, write_data
from tests.support import COMMAND, ROOT, assert_same_run, logged

_PATIENCE = 300  # seconds, after which a pair counts as hung


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def environment(address, **more):
    """Each host has two devices, and the first listens on loopback only."""
    settings = {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_NUM_CPU_DEVICES": "2"}
    return os.environ | settings | {name: str(value) for name, value in more.items()}


@contextlib.contextmanager
def pair(folder, flags, second_flags=None):
    """Starts both hosts, each in a folder of its own. The first one's run is `folder/0/run`."""
    address, processes = free_address(), []
    for index in range(2):
        home = folder / str(index)
        home.mkdir(exist_ok=True)
        own_flags = second_flags if index and second_flags else flags
        command = [*COMMAND, *own_flags, "--workdir=run"]
        with (home / "out").open("w") as out, (home / "said").open("w") as said:
            processes.append(
                subprocess.Popen(
                    [*command, f"--distributed={address},2,{index}"],
                    cwd=home,
                    env=environment(address, ADVTEXT_CACHE=home / "cache"),
                    stdout=out,
                    stderr=said,
                )
            )
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def statuses(processes):
    return [process.wait(_PATIENCE) for process in processes]


def said(folder):
    return [(folder / str(index) / "said").read_text() for index in range(2)]


def finish(folder, flags):
    with pair(folder, flags) as processes:
        assert statuses(processes) == [0, 0], said(folder)


def wait_for_step(processes, folder, step):
    log = folder / "0" / "run" / "metrics.jsonl"
    while not (log.exists() and f'"step": {step},' in log.read_text()):
        assert processes[0].poll() is None, said(folder)
        time.sleep(0.005)


def numbers(results):
    return [x for x in jax.tree.leaves(results) if not isinstance(x, str)]


def losses(workdir):
    return [line["loss"] for line in logged(workdir)]


@pytest.mark.parametrize(
    "model", [pytest.param(m, marks=[pytest.mark.slow] * (m != "adm")) for m in MODELS]
)
def test_a_run_moves_from_eight_devices_to_one_to_two_hosts_and_no_loss_changes(
    model, tmp_path, use_devices
):
    data, workdir = write_data(model, tmp_path), tmp_path / "0" / "run"
    expected = train(config_of(model, data, max_steps=10), tmp_path / "unbroken")
    use_devices(8)
    train(config_of(model, data, max_steps=2, shard_state=True), workdir)
    use_devices(1)
    train(config_of(model, data, max_steps=3), workdir)
    finish(tmp_path, flags_of(model, data, max_steps=10, shard_state=model == "nmt"))

    assert losses(workdir) == pytest.approx(losses(expected.workdir), rel=1e-5)
    results = json.loads((tmp_path / "0" / "out").read_text().splitlines()[-1])
    assert numbers(results) == pytest.approx(numbers(expected.results), rel=1e-4)
    assert load_run(workdir).results == results
    first, second = said(tmp_path)
    assert "4 × cpu of 2 hosts" in first
    assert "Training on" not in second
    assert "parameters" not in (tmp_path / "1" / "out").read_text()
    assert not (tmp_path / "1" / "run").exists()


@pytest.mark.parametrize("place", ["host", "host:1,2", "host:1,2,2", "host,2,0"])
def test_a_mistyped_place_is_refused(place):
    with pytest.raises(UserError, match="ADDRESS:PORT"), hosts.joined(place):
        pass


def slurm(tasks, index, visible, **more):
    settings = {"STEP_TASKS_PER_NODE": tasks, "LOCALID": index, **more}
    return {f"SLURM_{name}": x for name, x in settings.items()} | {"CUDA_VISIBLE_DEVICES": visible}


def mpi(size, rank):
    return {"OMPI_COMM_WORLD_LOCAL_SIZE": size, "OMPI_COMM_WORLD_LOCAL_RANK": rank}


_ALL = []  # for JAX, which restricts the devices to a list that is not empty, and guesses for None
_LAYOUTS = {
    "no scheduler": ({}, _ALL),
    "a process a node": (slurm("1(x4)", 0, "0,1,2,3", GPUS_ON_NODE=4), _ALL),
    "a process a GPU": (slurm("4(x2)", 2, "4,5,6,7", GPUS_ON_NODE=4), [2]),
    "two GPUs a process": (slurm("2(x3)", 1, "0,1,2,3", GPUS_ON_NODE=4), [2, 3]),
    "uneven nodes": (slurm("4(x2),2", 1, "0,1", GPUS_ON_NODE=2), [1]),
    "bound to one": (slurm("4", 3, "0"), _ALL),
    "bound to two": (slurm("2", 1, "2,3", GPUS_ON_NODE=4), _ALL),
    "two asked for": (slurm("2", 1, "0,1", GPUS_PER_TASK="a100:2"), _ALL),
    "one asked for, unbound": (slurm("2", 1, "0,1", GPUS_PER_TASK=1), [1]),
    "MPI, a process a node": (mpi(1, 0), _ALL),
    "MPI, a process a GPU": (mpi(4, 3), [3]),
    "MPI inside Slurm": (slurm("1(x2)", 0, "0,1,2,3") | mpi(2, 1), [2, 3]),
    "the user's choice": (slurm("4", 2, "0,1,2,3") | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
}


@pytest.mark.parametrize("place", ["auto", "127.0.0.1:7000,8,0"])
@pytest.mark.parametrize("layout", _LAYOUTS)
def test_a_process_takes_its_share_of_its_node_s_gpus(layout, place, monkeypatch):
    (variables, expected), given = _LAYOUTS[layout], {}
    monkeypatch.setattr(os, "environ", {name: str(x) for name, x in variables.items()})
    monkeypatch.setattr(jax.distributed, "initialize", given.update)
    with hosts.joined(place):
        pass
    assert given.get("local_device_ids") == expected


@pytest.mark.slow
def test_two_hosts_survive_a_signal_to_one_and_the_death_of_either(tmp_path):
    flags, unbroken = flags_of("lm", write_data("lm", tmp_path), epochs=8), tmp_path / "unbroken"
    unbroken.mkdir()
    finish(unbroken, flags)
    with pair(tmp_path, flags) as processes:
        wait_for_step(processes, tmp_path, 12)
        processes[1].send_signal(signal.SIGTERM)
        assert 0 not in statuses(processes)
    assert f"Saved step {logged(tmp_path / '0' / 'run')[-1]['step']}." in said(tmp_path)[0]
    for victim, step in enumerate([100, 155]):  # in training, and in fine-tuning
        with pair(tmp_path, flags) as processes:
            wait_for_step(processes, tmp_path, step)
            processes[victim].kill()
            assert processes[1 - victim].wait(60) != 0
    finish(tmp_path, flags)
    assert_same_run(tmp_path / "0" / "run", load_run(unbroken / "0" / "run"))


@pytest.mark.slow
def test_two_hosts_that_each_save_their_own_slices_survive_a_kill_of_either_in_a_save(tmp_path):
    keys = {"model.body": "llama", "max_steps": 9, "checkpoint_every": 3, "max_eval_batches": 1}
    data, unbroken = write_data("gpt", tmp_path), tmp_path / "unbroken"
    flags = flags_of("gpt", data, shard_state=True, **keys)
    for folder in (unbroken, tmp_path):
        for index in "01":
            (folder / index).mkdir(parents=True)
            (folder / index / "cache").symlink_to(tmp_path / "cache", target_is_directory=True)
        (folder / "1" / "run").symlink_to(folder / "0" / "run")
    (tmp_path / "cache").mkdir(0o700)
    finish(unbroken, flags)
    checkpoints = tmp_path / "0" / "run" / "checkpoints"
    for victim, step in enumerate([6, 9]):
        with pair(tmp_path, flags) as processes:
            while not list(checkpoints.glob(f"{step}*/params")):  # the optimiser's state is to come
                assert processes[0].poll() is None, said(tmp_path)
                time.sleep(0.002)
            processes[victim].kill()
            assert processes[1 - victim].wait(_PATIENCE) != 0
    finish(tmp_path, flags)

    assert "Resuming from step" in said(tmp_path)[0]
    assert not list(checkpoints.glob("*tmp"))
    assert list(checkpoints.glob("9/params/ocdbt.process_1"))
    assert_same_run(checkpoints.parent, load_run(unbroken / "0" / "run"))
    unsharded = train(config_of("gpt", data, **keys), tmp_path / "unsharded")
    assert losses(checkpoints.parent) == pytest.approx(losses(unsharded.workdir), rel=1e-5)


@pytest.mark.slow
def test_hosts_with_different_data_are_refused_before_any_writing(tmp_path):
    data, other = write_data("lm", tmp_path), tmp_path / "other.txt"
    other.write_text(data.read_text().replace("heron", "egret"))
    with pair(tmp_path, flags_of("lm", data), flags_of("lm", other)) as processes:
        assert 0 not in statuses(processes)
    assert "The hosts disagree: the data's fingerprint" in said(tmp_path)[1]
    assert not (tmp_path / "0" / "run").exists()


_FAKES = {
    "scontrol": '[ "$*" = "show hostnames node[1-2]" ] && printf "127.0.0.1\\nnode2\\n"',
    "srun": """while [[ $1 == --* ]]; do shift; done
        SLURM_NTASKS=2 SLURM_PROCID=1 "$@" & SLURM_NTASKS=2 SLURM_PROCID=0 "$@" && wait $!""",
    "gcloud": """[ "${*:1:7}" = "compute tpus tpu-vm ssh pod --zone=z --worker=all" ] || exit 9
        host() { WORKER=$1 TMPDIR=$(mktemp -d "$PWD/tmp.XXXX") sh -c "${2#--command=}"; }
        host 1 "$8" & host 0 "$8" && wait $!""",
    # A real host would learn its place from the cloud.
    "my code/.venv/bin/python": f"""[ "${{@: -1}}" = --distributed ] || exit 9
        exec {sys.executable} "${{@:1:$#-1}}" --distributed=$FIRST_HOST,2,$WORKER""",
}
_LAUNCHERS = {
    "slurm": [ROOT / "launch" / "slurm.sh"],
    "pod": [
        sys.executable,
        ROOT / "launch" / "tpu_pod.py",
        "pod",
        "--zone=z",
        "--checkout=my code",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", _LAUNCHERS)
def test_a_launcher_starts_every_host_with_its_arguments_as_typed(launcher, tmp_path):
    for name, script in _FAKES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for checkout in (tmp_path, tmp_path / "my code"):
        (checkout / "launch").symlink_to(ROOT / "launch")
    address, data = free_address(), write_data("adm", tmp_path)
    workdir = tmp_path / 'it\'s $HOME; "a" `run`'
    env = environment(
        address,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        FIRST_HOST=address,
        SLURM_JOB_NODELIST="node[1-2]",
        ADVTEXT_PORT=address.split(":")[1],
        ADVTEXT_PYTHON=sys.executable,
    )
    flags = [*flags_of("adm", data, max_steps=6), f"--workdir={workdir}"]
    command = [*_LAUNCHERS[launcher], *["--"] * (launcher == "pod"), *flags]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=_PATIENCE)
    assert b"of 2 hosts" in done.stderr
    assert done.returncode == 0
    config = config_of("adm", data, max_steps=10)
    train(config, workdir)
    expected = train(config, tmp_path / "unbroken")
    assert losses(workdir) == pytest.approx(losses(expected.workdir), rel=1e-5)


@pytest.mark.parametrize(("launcher", "program"), [("slurm", "srun"), ("pod", "gcloud")])
def test_a_dry_run_prints_a_command_that_a_shell_reads_back(launcher, program):
    command = [*_LAUNCHERS[launcher], "--dry-run", *["--"] * (launcher == "pod"), "--workdir=a $b"]
    printed = subprocess.check_output(command, text=True)
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {printed}"], text=True)
    assert words.splitlines()[0] == program
    assert "--workdir=a $b" in words.splitlines()[-1]
