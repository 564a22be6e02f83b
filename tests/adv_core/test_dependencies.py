"""All that a run depends on is known by content."""

import shutil

import pytest

from adv_core import UserError, load_run, train
from adv_core.analysis.comparison import compare
from adv_core.cli import main
from adv_core.workdir.folder import Manifest, RunFolder
from adv_docgan.task import DocumentModelling
from tests.models import write_data
from tests.support import snapshot


@pytest.fixture(scope="module")
def begun(quick, tmp_path_factory):
    return train(quick(max_steps=5), tmp_path_factory.mktemp("begun")).workdir


@pytest.fixture
def parent(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "parent")


def compared(config, workdir, vary="model.leak=0.2,0.3"):
    return compare(config, str(workdir), seeds=1, vary=[vary], data_dir=None)


def test_compare_pairs_no_runs_from_two_states_of_a_parent(quick, parent, tmp_path):
    config, workdir = quick(init_from=parent, max_steps=1), tmp_path / "ab"
    compared(config, workdir)
    train(quick(max_steps=40), parent)
    for _ in ("while its runs are finished", "and while they are not"):
        before = snapshot(workdir)
        with pytest.raises(UserError, match="init_from has changed"):
            compared(config, workdir, "model.leak=0.4,0.2")
        assert snapshot(workdir) == before
        for results in workdir.rglob("results.json"):
            results.unlink()


def test_compare_notices_a_parent_that_changes_between_its_runs(
    quick, parent, tmp_path, monkeypatch
):
    def train_both(*arguments, **keywords):
        run = train(*arguments, **keywords)
        train(quick(max_steps=40), parent)
        return run

    monkeypatch.setattr("adv_core.analysis.comparison.train", train_both)
    with pytest.raises(UserError, match="init_from has changed"):
        compared(quick(init_from=parent, max_steps=1), tmp_path / "ab")


@pytest.mark.parametrize("vary", ["model.leak=0.2,0.3", "data.idf_power=1,2"])
def test_compare_notices_data_that_changes_between_its_runs(vary, quick, tmp_path, monkeypatch):
    data = write_data("adm", tmp_path)
    shorter = data.read_bytes().partition(b"\n")[2]

    def train_and_edit(*arguments, **keywords):
        run = train(*arguments, **keywords)
        data.write_bytes(shorter)
        return run

    monkeypatch.setattr("adv_core.analysis.comparison.train", train_and_edit)
    with pytest.raises(UserError, match=r"data (has changed|is not what)"):
        compared(quick(**{"data.path": data, "max_steps": 1}), tmp_path / "ab", vary)


def test_compare_refuses_a_run_that_does_not_know_its_parent(quick, parent, tmp_path):
    config, workdir = quick(init_from=parent, max_steps=1), tmp_path / "ab"
    compared(config, workdir)
    old = load_run(next(workdir.glob("*/seed-0")))
    manifest = RunFolder(old.workdir).manifest()
    old.folder.write_manifest(old.config, Manifest(*manifest[:3], {"init_from": None}))
    with pytest.raises(UserError, match="too old to say what init_from held"):
        compared(config, workdir)


def test_compare_does_not_lengthen_only_the_last_phase_of_a_run(tiny, tmp_path):
    changes = {
        "optimizer.schedule": "constant",
        "finetune.rounds": 1,
        "finetune.learning_rate": 0.01,
    }
    train(tiny(epochs=1, **changes), tmp_path / "log_every=1" / "seed-0")
    with pytest.raises(UserError, match="ended a phase with epochs=1"):
        compared(tiny(epochs=2, **changes), tmp_path, "log_every=1,2")


def test_a_parent_may_move_and_a_child_goes_on_whatever_becomes_of_it(quick, parent, tmp_path):
    child = train(quick(init_from=parent, max_steps=1), tmp_path / "child")
    moved = shutil.move(parent, tmp_path / "moved")
    assert train(quick(init_from=moved, max_steps=1), child.workdir).results == child.results
    train(quick(max_steps=40), moved)
    with pytest.raises(UserError, match=r"init_from=.* does not hold"):
        train(quick(init_from=moved, max_steps=1), child.workdir)
    main([f"--workdir={child.workdir}"])
    assert train(quick(init_from=moved, max_steps=2), child.workdir).results["step"] == 2


def test_a_child_traces_its_untrained_model_once(quick, parent, tmp_path, monkeypatch):
    initial, traces = DocumentModelling.initial, []

    def counted(task, key):
        traces.append(key)
        return initial(task, key)

    monkeypatch.setattr(DocumentModelling, "initial", counted)
    train(quick(init_from=parent, max_steps=0), tmp_path / "child")
    assert len(traces) == 1


def test_a_word_list_may_move_but_not_change(quick, tmp_path):
    words = tmp_path / "words.txt"
    words.write_text("hive\ngale\npawn\n")
    run = train(quick(**{"data.vocabulary": words, "max_steps": 1}), tmp_path / "run")
    words = words.rename(tmp_path / "moved.txt")
    config = quick(**{"data.vocabulary": words, "max_steps": 1})
    assert train(config, run.workdir).results == run.results
    words.write_text("hive\ngale\nrook\n")
    with pytest.raises(UserError, match=r"data\.vocabulary=.* does not hold"):
        train(config, run.workdir)


def test_a_report_holds_no_absolute_path(quick, parent, tmp_path):
    other = shutil.copytree(parent, tmp_path / "copy" / "parent")
    compared(quick(max_steps=1), tmp_path / "ab", f"init_from={parent},{other}")
    main(["report", f"--workdir={tmp_path / 'ab'}"])
    page = (tmp_path / "ab" / "report.html").read_text("utf-8")
    assert "init_from=copy/parent" in page
    assert "<td>posts.jsonl</td>" in page
    assert str(tmp_path.parent) not in page
