import io
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from adv_core import UserError, load_config, load_run, train
from adv_core.cli import main
from adv_core.cli.streaming import batches_as_they_come
from adv_core.config import flatten, override
from adv_lm.language.data.sources import TextLoader
from adv_lm.language.run import LanguageModelRun
from tests.support import COMMAND, assert_same_bits, snapshot

LM = "--config=lm:tiny"

MISTAKES = {
    "trian": "no command trian. Did you mean train?",
    "train": "--config is required",
    "--config.seed=1": "--config is required",
    "--workdir=nowhere": "no run in nowhere",
    "--workdir=RUN --config.seed=1": "another config: seed was 0, now 1",
    "--confg=lm": "Did you mean --config?",
    f"{LM} --wrokdir=x": "Did you mean --workdir?",
    f"{LM} --max_steps=3": "Did you mean --config.max_steps?",
    f"{LM} config.max_steps=3": "Did you mean --config.max_steps?",
    f"{LM} --config.max_steps 3": "--config.max_steps=VALUE",
    f"{LM} --config.adversary.alhpa=0": "Did you mean adversary.alpha?",
    f"{LM} --config.alpha=0": "Did you mean adversary.alpha?",
    f"{LM} --config.max_steps=many": "max_steps must be a whole number",
    f"{LM} --config.batch_size=None": "batch_size must be above 0",
    f"{LM} --config.dropout.input=1.5": "dropout.input must be at least 0 and below 1",
    f"{LM} --config.adversary.alpha=-1": "adversary.alpha must be 0 or more",
    f"{LM} --config.adversary.alpha=nan": "adversary.alpha must be 0 or more",
    f"{LM} --config.adversary.epsilon=0.1": "Set one of them to 0",
    f"{LM} --config.model.experts=0": "model.experts must be above 0",
    f"{LM} --config.model.embedding_size=9": "tied",
    f"{LM} --config.model.layer_sizes=a,b": "a list such as",
    f"{LM} --config.task=other": "no task 'other'",
    f"{LM} --config.init_from=nowhere": "init_from: There is no run",
    f"{LM} --config.data.name=wikitext-2": "Did you mean wikitext2?",
    f"{LM} --config.data.path=missing.txt": "no file or folder",
    f"{LM} --config.data.path=empty.txt": "empty.txt has no words",
    f"{LM} --config.data.path=short.txt": "too short: it has 16 bytes, and batch_size=15",
    f"{LM} --config.data.path=short.txt --config.data.encoding=utf9": "no text encoding 'utf9'",
    f"{LM} --workdir=short.txt": "is a file",
    f"{LM} --workdir=other": "config.json is not advtext's",
    f"{LM} --workdir=RUN --config.seed=1": "now 'subwords'; seed was 0, now 1",
    f"{LM} {LM}": "--config is given more than once",
    f"{LM} --workdir=a --workdir b": "--workdir is given more than once",
    f"{LM} --config.seed=1 --config.seed=2": "--config.seed is given more than once",
    f"{LM} --distributed --distributed": "--distributed is given more than once",
    "evaluate --workdir=RUN --cache --cache": "--cache is given more than once",
    f"data {LM} --split=dev": "invalid choice",
    "data --workdir=nowhere": "no run in nowhere",
    "export --workdir=RUN --output=words.txt --step=first": "has not kept step first",
    "--config=wt2_mso": "Did you mean wt2_mos?",
    "--config=lm:tinny": "no variant :tinny",
    "--config=typo.py": "typo.py, line 4",
    "--config=empty.txt": "defines no get_config",
    "evaluate --workdir=nowhere": "no run in nowhere",
    "evaluate --workdir=RUN --split=dev": "invalid choice",
    "evaluate --workdir=RUN --input=empty.txt": "no words",
    "evaluate --workdir=RUN --input=short.txt --split=test": "not both",
    "evaluate --workdir=RUN --config.seed=1": "evaluate has no flag --config.seed",
    "generate --workdir=RUN --workdir=RUN": "--workdir is given more than once",
    "evaluate --workdir=RUN --workdir=nowhere": "no run in nowhere",
    "export --workdir=RUN --format=ctranslate2 --output=x": "word2vec, transformers or peft",
    "score --workdir=RUN": "--input is required",
    "score --workdir=RUN --input=missing.txt": "Cannot read missing.txt",
    "generate --workdir=RUN --temperature=-1": "temperature must be 0 or more",
    f"{LM} --workdir=s3://runs/a": "a local path or gs://",
    f"{LM} --workdir='runs\\a'": "cannot hold a backslash",
    f"compare {LM} --seeds=0": "--seeds must be at least 1",
    f"compare {LM} --workdir=RUN": "a local folder of its own",
    f"compare {LM} --vary=adversary.alpha=0.1": "two values or more",
    f"compare {LM} --vary=alpha=0,1": "Did you mean adversary.alpha?",
    f"compare {LM} --vary=adversary.alpha=0,-1": "adversary.alpha must be 0 or more",
    f"compare {LM} --vary=adversary.alpha=1e-3,0.001": "adversary.alpha=0.001 twice",
    f"compare {LM} --vary=seed=1,2": "cannot take seed",
    f"compare {LM} --vary=epochs=1,2 --vary=config.epochs=3,4": "cannot take epochs twice",
    f"compare {LM} --vary=epochs=1,2 --config.epochs=1": "--config.epochs cannot set it",
    "compare --config=adm:tiny --config.adversary.negatives=shuffled": "cannot set it",
    f"config {LM} --config.epochs=0": "epochs must be above 0",
    "report --workdir=RUN --workdir=nowhere": "no run in nowhere",
    "export --workdir=RUN": "--output is required",
    "diversity --workdir=RUN --input=empty.txt": "no words",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_a_short_error_and_changes_nothing(
    line, trained, tmp_path, empty_cache, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "short.txt").write_text("three short words")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text("{}")
    (tmp_path / "typo.py").write_text(
        "from adv_lm import lstm\ndef get_config():\n"
        "    config = lstm.default_config()\n    config.dropout.inptu = 0\n"
    )
    before = snapshot(tmp_path), snapshot(trained.workdir)
    with pytest.raises(SystemExit) as stop:
        main([word.replace("RUN", str(trained.workdir)) for word in shlex.split(line)])
    out, error = capsys.readouterr()
    assert (stop.value.code, out) == (2, "")
    assert MISTAKES[line] in error
    assert error.count("\n") <= 3
    assert not list(empty_cache.glob("*/*"))
    shutil.rmtree(empty_cache, ignore_errors=True)  # its own empty folders may stay
    assert (snapshot(tmp_path), snapshot(trained.workdir)) == before


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model.layer_sizes", "(8, 4)", (8, 4)),
        ("model.layer_sizes", "[8,4]", (8, 4)),
        ("model.layer_sizes", "8", (8,)),
        ("adversary.gate", "false", False),
        ("adversary.alpha", "0", 0.0),
        ("data.max_vocabulary", "None", None),
        ("max_steps", "10_000", 10_000),
        ("data.path", "007", "007"),
    ],
)
def test_an_override_takes_its_keys_type(key, text, value):
    override(config := load_config("lm"), key, text)
    assert repr(config[key]) == repr(value)


def test_training_prints_only_its_results_and_names_its_folder_after_the_config(
    corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    main([LM, f"--config.data.path={corpus}", "--config.max_steps=2"])
    results = json.loads((tmp_path / "runs" / "lm-tiny" / "results.json").read_text())
    assert json.loads(capsys.readouterr().out) == results
    assert results["step"] == 2


def test_a_workdir_alone_resumes_under_the_runs_own_config(tiny, trained, tmp_path):
    train(tiny(max_steps=2), tmp_path)
    main([f"--workdir={tmp_path}", "--config.max_steps=None"])
    assert_same_bits(load_run(tmp_path).params, trained.params)


def test_a_closed_pipe_ends_quietly(trained, corpus):
    command = [*COMMAND, "score", f"--workdir={trained.workdir}", f"--input={corpus}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_an_inputs_encoding_can_be_named(trained, tmp_path, capsys):
    (tmp_path / "old.txt").write_text("a façade", encoding="latin-1")
    flags = [f"--workdir={trained.workdir}", f"--input={tmp_path / 'old.txt'}"]
    main(["score", *flags, "--config.data.encoding=latin-1"])
    assert [json.loads(capsys.readouterr().out)] == trained.score("a façade")


def test_results_are_utf8_in_any_locale(trained, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["generate", f"--workdir={trained.workdir}", "--prompt=a façade", "--length=0"])
    assert sys.stdout.buffer.getvalue().decode() == "a façade\n"


@pytest.mark.slow
def test_a_repeated_command_compiles_nothing_and_imports_no_logger(
    trained, empty_cache, monkeypatch
):
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    monkeypatch.setenv("JAX_EXPLAIN_CACHE_MISSES", "1")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    command = [*COMMAND, "generate", f"--workdir={trained.workdir}"]
    first, again = (
        subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)
    )
    assert again.stdout == first.stdout
    assert "PERSISTENT COMPILATION CACHE MISS" in first.stderr
    assert "PERSISTENT COMPILATION CACHE MISS" not in again.stderr
    assert "tensorboardX" not in again.stderr


def test_help_lists_commands_and_configs_without_loading_jax():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "advtext generate --workdir" in done.stdout
    assert "wt2_mos" in done.stdout
    assert "on a run of a language model:" in done.stdout
    assert "jaxlib" not in done.stderr


def test_config_prints_the_resolved_config_and_trains_nothing(
    trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    main(["config", "--config=wt2_mos:baseline", "--config.model.layer_sizes=8,4"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["model"]["layer_sizes"], printed["adversary"]["alpha"]) == ([8, 4], 0)
    assert not snapshot(tmp_path)
    main(["config", f"--workdir={trained.workdir}"])
    assert flatten(json.loads(capsys.readouterr().out)) == flatten(trained.config)


def test_data_prints_one_example_to_a_line_and_writes_nothing(
    trained, tmp_path, monkeypatch, capsys
):
    text = "façade\n\r\x0b\x1c\x85\u2028\u2029\ud800 🙂"

    def examples(loader, data_dir, split):
        yield {"text": text}
        yield {"path": loader.data.path, "data_dir": str(data_dir), "split": split}

    def printed(*flags):
        main(["data", *flags])
        out = capsys.readouterr().out
        assert "façade" in out
        return [json.loads(line) for line in out.splitlines()]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TextLoader, "examples", examples)
    assert printed(LM, "--config.data.path=my.txt") == [
        {"text": text},
        {"path": str(tmp_path / "my.txt"), "data_dir": "None", "split": "train"},
    ]
    _, asked = printed(f"--workdir={trained.workdir}", "--split=test", "--data_dir=corpora")
    assert asked == {"path": trained.config.data.path, "data_dir": "corpora", "split": "test"}
    assert not snapshot(tmp_path)


def test_data_stops_quietly_when_its_reader_has_had_enough(monkeypatch, capsys):
    monkeypatch.setattr(TextLoader, "examples", lambda *_: itertools.repeat({"text": "endless"}))
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        main(["data", LM])
    assert capsys.readouterr().err == ""


def test_data_refuses_a_task_that_has_no_loader(monkeypatch, capsys):
    monkeypatch.setattr(LanguageModelRun, "loader_class", None)
    with pytest.raises(SystemExit, match="2"):
        main(["data", LM])
    assert "has no loader" in capsys.readouterr().err


def test_export_takes_any_kept_step_and_by_default_the_selected_one(trained, tmp_path, capsys):
    workdir = shutil.copytree(trained.workdir, tmp_path / "run")
    kept = trained.folder.checkpoints.steps()
    first, last = kept[0], kept[-1]
    (workdir / "results.json").write_text(json.dumps(trained.results | {"selected_step": first}))

    def exported(*flags):
        main(["export", f"--workdir={workdir}", "--output=-", *flags])
        return capsys.readouterr().out

    assert exported() == exported(f"--step={first}") != exported("--step=last")
    assert_same_bits(
        load_run(workdir, step="last").params, trained.folder.checkpoints.weights(last)
    )
    with pytest.raises(UserError, match=f"not kept step 0. Choose {first}, .*{last} or last"):
        load_run(workdir, step=0)


def test_a_task_can_declare_a_new_command_and_a_step_flag_of_its_own(
    trained, tmp_path, monkeypatch, capsys
):
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info/entry_points.txt").write_text(
        "[advtext.commands]\nx = extra:ALL"
    )
    (tmp_path / "extra.py").write_text(
        "from adv_core.cli.commands import Command, Flag\n"
        "ALL = [Command('word', 'print a word', '', [Flag('step', 'its id', int, required=True)])]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(type(trained), "word", lambda run, step: run.vocabulary[step], False)
    main(["word", f"--workdir={trained.workdir}", "--step=1"])
    assert capsys.readouterr().out == "<unk>\n"


def test_each_line_of_a_pipe_is_answered_before_the_next_is_sent(trained):
    command = [*COMMAND, "score", f"--workdir={trained.workdir}", "--input=-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as process:
        for line in ("the tide", "", "okapi"):
            print(line, file=process.stdin, flush=True)
            assert [json.loads(process.stdout.readline())] == trained.score(line)
        rest, _ = process.communicate("a fac\u0327ade\r\n\r\nokapi\u2028tide")
    expected = trained.score(["a façade", "", "okapi tide"])
    assert [json.loads(line) for line in rest.splitlines()] == expected
    assert process.returncode == 0


def test_lines_that_came_before_a_fault_are_answered_and_then_the_fault_is_raised():
    def lines():
        yield from range(25_000)
        raise UserError("a bad byte")

    seen = []
    with pytest.raises(UserError, match="a bad byte"):  # noqa: PT012
        for batch in batches_as_they_come(lines()):
            seen += batch
    assert seen == list(range(25_000))


def test_score_writes_to_an_output_but_not_over_its_input(trained, tmp_path, capsys):
    (lines := tmp_path / "lines.txt").write_text("the tide\n")
    flags = ["score", f"--workdir={trained.workdir}", f"--input={lines}"]
    main([*flags, f"--output={tmp_path / 'scores'}"])
    assert [json.loads((tmp_path / "scores").read_text())] == trained.score("the tide")
    with pytest.raises(SystemExit, match="2"):
        main([*flags, f"--output={lines}"])
    assert (capsys.readouterr().out, lines.read_text()) == ("", "the tide\n")
