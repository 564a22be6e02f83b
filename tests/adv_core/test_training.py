"""Resuming, stopping and starting from another run, on the language model."""

import shutil
import signal
import subprocess
import time

import filelock
import jax
import pytest
from tensorboardX.proto.event_pb2 import Event

from adv_core import UserError, load_config, load_run, train
from adv_core.loop import Phase
from adv_core.workdir import checkpoints
from adv_core.workdir.folder import RunFolder
from adv_lm.language.task import LanguageModelling
from tests.support import COMMAND, assert_same_bits, assert_same_run, logged, sentences, snapshot

# Three epochs of about 20 steps, averaged from the second, and three more of fine-tuning.
RECIPE = {"log_every": 7, "checkpoint_every": 10, "dynamic.tune": False, "window.variable": False}
# Each length of window is compiled apart, so only a slow test has several.
VARIABLE = RECIPE | {"window.variable": True}


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return train(tiny("wt2_mos", **RECIPE), tmp_path_factory.mktemp("unbroken"))


def check_steps(run):
    return [line["step"] for line in logged(run.workdir) if "valid_loss" in line]


def test_the_recipe_selects_the_best_check_and_keeps_few_checkpoints(unbroken):
    checks = {
        line["step"]: line["valid_loss"]
        for line in logged(unbroken.workdir)
        if "valid_loss" in line
    }
    assert len(checks) == 6
    assert unbroken.step == unbroken.results["selected_step"] == min(checks, key=checks.get)
    assert unbroken.evaluate(split="valid")["loss"] == pytest.approx(min(checks.values()))
    kept = RunFolder(unbroken.workdir).checkpoints.steps()
    assert {unbroken.step, max(checks)} <= set(kept)
    assert 2 <= len(kept) <= 4


def test_raising_max_steps_continues_the_same_run(unbroken, tiny, tmp_path):
    end_of_first_phase = check_steps(unbroken)[2]
    for max_steps in [0, 9, end_of_first_phase, end_of_first_phase + 4]:
        run = train(tiny("wt2_mos", **RECIPE, max_steps=max_steps), tmp_path)
        assert run.results["step"] == max_steps
        assert "test_dynamic_perplexity" not in run.results
    train(tiny("wt2_mos", **RECIPE), tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_fine_tuning_starts_from_the_best_weights(tiny, tmp_path, monkeypatch):
    seen, validate = [], LanguageModelling.validate

    def first_is_best(task, params):
        seen.append(jax.device_get(params))
        return validate(task, params)._replace(score=len(seen))

    monkeypatch.setattr(LanguageModelling, "validate", first_is_best)
    changes = {"finetune.rounds": 1, "finetune.learning_rate": 1e-30, "epochs": 2}
    run = train(tiny(**changes), tmp_path)
    assert (seen[1]["embedding"] != seen[0]["embedding"]).any()
    assert_same_bits(seen[3]["embedding"], seen[0]["embedding"])
    assert_same_bits(run.params, seen[0])


def start_command(corpus, workdir):
    flags = [f"--config.{key}={value}" for key, value in VARIABLE.items()]
    flags += ["--config=wt2_mos:tiny", f"--config.data.path={corpus}", f"--workdir={workdir}"]
    return subprocess.Popen([*COMMAND, *flags], stderr=subprocess.PIPE, text=True)


def stop_after(process, workdir, step, number):
    """Sends the signal once the log has passed `step`, and returns what the process said."""
    log = workdir / "metrics.jsonl"
    while not (log.exists() and f'"step": {step},' in log.read_text()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(number)
    return process.communicate()[1]


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bits(tiny, corpus, tmp_path, tmp_path_factory):
    unbroken = train(tiny("wt2_mos", **VARIABLE), tmp_path_factory.mktemp("variable"))
    checks = check_steps(unbroken)
    stop_after(start_command(corpus, tmp_path), tmp_path, checks[1], signal.SIGKILL)
    process = start_command(corpus, tmp_path)
    said = stop_after(process, tmp_path, checks[2], signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM
    assert "Resuming from step" in said
    assert not (tmp_path / "results.json").exists()
    stop_after(start_command(corpus, tmp_path), tmp_path, checks[4], signal.SIGKILL)
    process = start_command(corpus, tmp_path)
    process.communicate()
    assert process.returncode == 0
    assert_same_run(tmp_path, unbroken)


def test_ctrl_c_saves_the_current_step(tiny, tmp_path, monkeypatch, request):
    inherited = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job's is off
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    validate = LanguageModelling.validate

    def interrupted(task, params):
        signal.raise_signal(signal.SIGINT)
        return validate(task, params)

    monkeypatch.setattr(LanguageModelling, "validate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(tiny(), tmp_path)
    assert load_run(tmp_path).step == logged(tmp_path)[-1]["step"]
    assert load_run(tmp_path).results == {}


def test_more_epochs_continue_a_run_only_if_no_schedule_depends_on_them(tiny, trained, tmp_path):
    constant = {"optimizer.schedule": "constant"}
    train(tiny(epochs=1, **constant), tmp_path / "raised")
    train(tiny(epochs=2, **constant), tmp_path / "raised")
    assert_same_run(tmp_path / "raised", train(tiny(epochs=2, **constant), tmp_path / "direct"))
    with pytest.raises(UserError, match="cannot go back to epochs=1"):
        train(tiny(epochs=1, **constant), tmp_path / "raised")
    with pytest.raises(UserError, match="epochs was 3, now 4"):
        train(tiny(epochs=4), trained.workdir)


def test_a_finished_run_is_left_as_it_is(tiny, trained):
    before = snapshot(trained.workdir)
    assert train(tiny(), trained.workdir).results == trained.results
    assert snapshot(trained.workdir) == before


def test_data_may_move_but_not_change(tiny, trained, corpus, tmp_path):
    workdir = shutil.copytree(trained.workdir, tmp_path / "run")
    text = shutil.copy(corpus, tmp_path / "moved.txt")
    assert train(tiny(data__path=str(text)), workdir).results == trained.results
    text.write_text("\n".join(sentences(400, seed=1)), encoding="utf-8")
    before = snapshot(workdir)
    with pytest.raises(UserError, match="data is not what the run"):
        train(tiny(data__path=str(text)), workdir)
    text.write_text("a b c\n" * 500, encoding="utf-8")
    with pytest.raises(UserError, match="data is not what the run") as error:
        train(tiny(data__path=str(text)), workdir)
    _, was, now = str(error.value).splitlines()
    assert f"{trained.results['valid_tokens']} validation" in was
    assert "1,800 training, 100 validation" in now
    assert snapshot(workdir) == before


def test_init_from_takes_the_weights_and_vocabulary_and_then_needs_no_parent(
    tiny, trained, tmp_path
):
    parent = shutil.copytree(trained.workdir, tmp_path / "parent")
    (tmp_path / "new.txt").write_text("the okapi counts the tide\n" * 100)
    config = tiny(init_from=str(parent), data__path=str(tmp_path / "new.txt"), max_steps=0)
    child = train(config, tmp_path / "child")
    assert child.vocabulary == trained.vocabulary
    assert_same_bits(child.params, trained.params)
    shutil.rmtree(parent)
    config.max_steps = None
    later = train(config, tmp_path / "child")
    assert later.results["test_perplexity"] < child.results["test_perplexity"]


def test_init_from_brings_the_parents_sizes_and_the_same_command_resumes(
    tiny, trained, tmp_path, capsys
):
    changes = {"model.layer_sizes": (8, 32), "model.embedding_size": 32, "data.hold_out": "tail"}
    config = tiny(init_from=str(trained.workdir), max_steps=0, **changes)
    assert_same_bits(train(config, tmp_path).params, trained.params)
    # On its parent's data, a run must also hold out what the parent did.
    assert "Keeping data.hold_out=blocks, model.embedding_size=16" in capsys.readouterr().err
    config.max_steps = 2
    assert train(config, tmp_path).results["step"] == 2


def test_a_diverging_run_stops_with_advice_and_skipped_steps_evict_no_checkpoint(tiny, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*lower learning rate"):
        train(tiny(optimizer__learning_rate=1e38, checkpoint_every=1), tmp_path)
    assert logged(tmp_path)[-1]["skipped_steps"] == 9
    assert RunFolder(tmp_path).checkpoints.steps() == [1]


def test_a_folder_in_use_is_refused(tiny, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another process"):
        train(tiny(), tmp_path)


def test_tensorboard_holds_the_logged_losses(trained):
    (path,) = (trained.workdir / "tensorboard").iterdir()
    data, losses = path.read_bytes(), {}
    while data:  # a record is its length, a checksum, the event and another checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        if event.summary.value and event.summary.value[0].tag == "loss":
            losses[event.step] = event.summary.value[0].simple_value
    assert losses == pytest.approx({line["step"]: line["loss"] for line in logged(trained.workdir)})


@pytest.mark.parametrize("name", ["ptb_awd", "ptb_mos", "wt2_awd", "wt2_mos"])
def test_the_published_recipes_stop_fine_tuning_as_their_authors_do(name):
    for config in (load_config(name), load_config(f"{name}:baseline")):
        assert (config.finetune.stop, config.averaging.interval) == ("nonmonotone", 5)


def test_the_next_batch_is_on_its_way_before_the_host_waits_for_a_step(tiny, tmp_path, monkeypatch):
    events, compile_step = [], Phase.compile

    def watched(phase, config):
        dispatch = compile_step(phase, config)

        def send(state, batches):
            state, fetch = dispatch(state, batches)
            events.append("send")
            return state, lambda: events.append("wait") or fetch()

        return send

    monkeypatch.setattr(Phase, "compile", watched)
    train(tiny(max_steps=4, window__variable=True), tmp_path)
    # The first is waited for, since its time is that of compiling.
    assert events == ["send", "wait", "send", "send", "wait", "send", "wait", "wait"]


def test_a_state_too_large_to_copy_is_saved_alike(tiny, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_COPIED_BYTES", 0)
    train(tiny(max_steps=2, checkpoint_every=1), tmp_path)
    train(tiny(), tmp_path)
    assert_same_run(tmp_path, trained)
