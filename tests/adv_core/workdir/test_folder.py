"""A run writes over and removes only what it wrote, and a finished one is left as it is."""

import json
import shutil

import pytest

from adv_core import UserError, load_run, train
from adv_core.cli import main
from adv_core.workdir.folder import RunFolder
from adv_docgan.task import DocumentModelling
from tests.models import MODELS, config_of, write_data
from tests.stored_runs import FOLDER
from tests.support import snapshot


@pytest.fixture
def workdir(quick_run, tmp_path):
    return shutil.copytree(quick_run.workdir, tmp_path / "run")


@pytest.mark.parametrize(
    "name", ["topics.txt", "map.png", "term_weights.npy", "vocabulary.txt", "metrics.jsonl"]
)
def test_a_new_run_refuses_a_folder_where_it_would_write_over_a_file(name, quick, tmp_path):
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=f"holds {name}"):
        train(quick(), tmp_path)
    assert snapshot(tmp_path) == before


def test_a_new_run_does_not_write_through_a_dangling_link(quick, tmp_path):
    (tmp_path / "metrics.jsonl").symlink_to("elsewhere")
    with pytest.raises(UserError, match=r"holds metrics\.jsonl"):
        train(quick(), tmp_path)


def test_more_training_keeps_the_users_files_and_drops_the_runs_stale_ones(quick, workdir, capsys):
    (stale,) = workdir.glob("evaluation/*.npz")
    stale_content, mine = stale.read_bytes(), [workdir / "topics.txt", workdir / "evaluation/notes"]
    for path in mine:
        path.write_text("mine")
    run = train(quick(steps=125), workdir)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert "topics.txt is not kept" in capsys.readouterr().err
    (index,) = workdir.glob("evaluation/*.npz")
    assert index.name == f"documents_{run.step}.npz"
    assert (index == stale) == (index.read_bytes() == stale_content)


def test_a_version_1_runs_own_files_are_replaced_and_no_others(tmp_path):
    workdir = shutil.copytree(FOLDER / "1" / "adm", tmp_path / "run")
    topics = (workdir / "topics.txt").read_text()
    (workdir / "evaluation" / "notes").write_text("mine")
    train(config_of("adm", write_data("adm", tmp_path), max_steps=20), workdir)
    assert (workdir / "topics.txt").read_text() != topics
    left = {path.name for path in (workdir / "evaluation").iterdir()}
    assert left == {"notes", "documents_20.json", "documents_20.npz"}


def test_a_ledger_cannot_name_a_file_outside_its_folder(workdir, tmp_path):
    outside = shutil.copy(workdir / "topics.txt", tmp_path / "outside")
    ledger = workdir / "written.sha256"
    ledger.write_text(ledger.read_text().replace("topics.txt", "evaluation/../../outside"))
    RunFolder(workdir).discard_derived([])
    assert outside.exists()


@pytest.mark.parametrize("change", [{"log_every": 7}, {"checkpoint_every": 3, "shard_state": True}])
def test_a_key_that_changes_no_result_leaves_a_finished_run_as_it_is(change, quick, workdir):
    before = snapshot(workdir)
    assert train(quick(**change), workdir).results == load_run(workdir).results
    assert snapshot(workdir) == before


def test_a_limit_that_is_never_reached_keeps_what_was_derived(quick, quick_run, workdir):
    before = snapshot(workdir / "evaluation")
    assert train(quick(max_steps=1000), workdir).results == quick_run.results
    assert snapshot(workdir / "evaluation") == before


@pytest.mark.parametrize("key", ["max_steps", "steps"])
def test_a_limit_cannot_go_below_where_the_run_is(key, quick, workdir):
    before = snapshot(workdir)
    with pytest.raises(UserError, match=f"has reached 120, so it cannot go back to {key}=119"):
        train(quick(**{key: 119}), workdir)
    assert snapshot(workdir) == before


def while_reading_data(monkeypatch, action):
    """Does something once, just after a task has read its data."""
    read = DocumentModelling.__init__

    def read_and_act(*arguments):
        monkeypatch.setattr(DocumentModelling, "__init__", read)
        read(*arguments)
        action()

    monkeypatch.setattr(DocumentModelling, "__init__", read_and_act)


def test_a_folder_is_held_while_its_corpus_is_read(quick, tmp_path, monkeypatch):
    def start_another():
        with pytest.raises(UserError, match="Another process"):
            train(quick(seed=1), tmp_path / "new")

    while_reading_data(monkeypatch, start_another)
    train(quick(max_steps=20), tmp_path / "new")
    assert load_run(tmp_path / "new").config.seed == 0


def test_a_finished_run_can_be_read_by_two_but_not_while_it_changes(quick, workdir, monkeypatch):
    while_reading_data(monkeypatch, lambda: train(quick(), workdir))
    assert train(quick(), workdir).results["step"] == 120
    while_reading_data(monkeypatch, lambda: train(quick(steps=140), workdir))
    with pytest.raises(UserError, match="Another process has changed"):
        train(quick(), workdir)


@pytest.mark.parametrize("model", MODELS)
def test_a_run_uses_its_data_as_it_first_read_it(model, tmp_path, monkeypatch):
    data, begin = write_data(model, tmp_path), RunFolder.begin
    content = data.read_bytes()

    def edit_the_corpus(*arguments):
        data.write_bytes(content + content.splitlines(keepends=True)[0])
        begin(*arguments)

    monkeypatch.setattr(RunFolder, "begin", edit_the_corpus)
    run = train(config_of(model, data, max_steps=0), tmp_path / "run")
    assert data.read_bytes() != content
    assert load_run(tmp_path / "run").results == run.results != {}


@pytest.mark.parametrize(
    ("model", "flags"),
    [pytest.param("lm", ["--dynamic"], marks=pytest.mark.slow), ("nmt", ["--beam=1"]), ("adm", [])],
)
def test_a_read_only_run_folder_can_be_evaluated(model, flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_data(model, tmp_path)
    workdir = shutil.copytree(FOLDER / "1" / model, tmp_path / "run")
    shutil.rmtree(workdir / "evaluation", ignore_errors=True)
    workdir.chmod(0o555)
    before = snapshot(workdir)
    main(["evaluate", f"--workdir={workdir}", *flags])
    workdir.chmod(0o755)
    assert json.loads(capsys.readouterr().out)["step"] == 2
    assert snapshot(workdir) == before


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("lm", "vocabulary.txt"),
        ("nmt", "subwords.model"),
        ("adm", "vocabulary.txt"),
        ("adm", "term_weights.npy"),
    ],
)
def test_a_vocabulary_that_is_cut_short_gets_a_clear_error(model, name, tmp_path):
    workdir = shutil.copytree(FOLDER / "1" / model, tmp_path / "run")
    content, config = (workdir / name).read_bytes(), config_of(model, write_data(model, tmp_path))
    at_a_line_end = content.find(b"\n", len(content) // 2) + 1
    for size in (0, len(content) // 2, len(content) - 2, at_a_line_end):
        (workdir / name).write_bytes(content[:size])
        with pytest.raises(UserError, match=r"vocabulary .* cut short"):
            load_run(workdir)
    with pytest.raises(UserError, match=r"vocabulary .* cut short"):
        train(config, workdir)
    (workdir / "results.json").unlink()
    with pytest.raises(UserError, match=r"vocabulary .* cut short"):
        train(config, workdir)


def test_a_run_folder_holds_no_training_text_and_search_shows_it_from_the_corpus(quick, tmp_path):
    data = write_data("adm", tmp_path)
    texts = [json.loads(line)["text"] for line in data.read_text().splitlines()]
    workdir = train(quick(**{"data.path": data, "max_steps": 20}), tmp_path / "run").workdir
    stored = b"".join(path.read_bytes() for path in workdir.rglob("*") if path.is_file())
    assert not [text for text in texts if text[:20].encode() in stored]
    (hit,) = load_run(workdir).search("hive nectar", top=1)
    assert hit["text"] == texts[int(hit["source"].split(":")[1]) - 1]
    data.unlink()
    assert load_run(workdir).search("hive nectar", top=1) == [hit | {"text": None}]


def test_a_version_1_run_still_shows_its_own_snippets():
    assert "hive" in load_run(FOLDER / "1" / "adm").search("hive", top=1)[0]["text"]
