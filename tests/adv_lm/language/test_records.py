"""Runs on records: where their samples end, and what they start from."""

import json
import math
import random

import numpy as np
import pytest

from adv_core import load_run, train
from adv_core.cli import main
from adv_core.plan import parent_settings
from adv_core.progress import Progress
from adv_lm.language.task import LanguageModelling
from tests.adv_lm.language.test_run import assert_same_scores_from_disk

NOUNS = ["ferry", "heron", "kettle", "meadow", "lantern", "orchard"]


@pytest.fixture(scope="module")
def poems(tmp_path_factory):
    path, choose = tmp_path_factory.mktemp("poems") / "poems.jsonl", random.Random(0).choice
    texts = [
        f"A {choose(NOUNS)}\nby one {choose(NOUNS)}\nand {choose(NOUNS)} ." for _ in range(400)
    ]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


@pytest.fixture(scope="module", params=["words", "subwords"])
def run(request, tiny, poems, tmp_path_factory):
    config = tiny(data__path=poems, data__tokenizer=request.param, epochs=15)
    return load_run(train(config, tmp_path_factory.mktemp("run")).workdir)


def test_a_sample_is_one_record_with_no_marker(run):
    for prompt in ("", "A heron\n"):
        lines = run.generate(prompt, length=200, temperature=0).split("\n")
        assert [line.split()[0] for line in lines] == ["A", "by", "and"]
        assert lines[-1].endswith(" .")


def test_the_records_of_a_split_score_the_same_as_an_input(run, tmp_path, capsys):
    main(["data", f"--workdir={run.workdir}", "--split=test"])
    (tmp_path / "test.jsonl").write_text(capsys.readouterr().out)
    main(["evaluate", f"--workdir={run.workdir}", f"--input={tmp_path / 'test.jsonl'}"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["tokens"] == run.results["test_tokens"]
    assert printed["perplexity"] == pytest.approx(run.results["test_perplexity"])


def test_a_record_too_long_for_memory_scores_as_any_other(run):
    assert_same_scores_from_disk(run, ["A heron\nby one okapi\n\nand <|endoftext|> ferry .\n"])


def test_a_parent_without_an_end_token_gets_one(trained, tiny, poems, tmp_path):
    config = tiny(data__path=poems, init_from=str(trained.workdir), max_steps=0)
    child = load_run(train(config, tmp_path).workdir)
    assert list(child.vocabulary) == [*trained.vocabulary, "<|endoftext|>"]
    np.testing.assert_array_equal(child.output_embedding[:-1], trained.output_embedding)


def test_a_fine_tune_that_ends_worse_selects_its_starting_weights(trained, tiny, tmp_path):
    config = tiny(init_from=str(trained.workdir), optimizer__learning_rate=1.0, max_steps=2)
    child = train(config, tmp_path)
    assert (child.results["step"], child.results["selected_step"]) == (2, 0)
    assert child.results["valid_perplexity"] == pytest.approx(trained.results["valid_perplexity"])
    assert not np.allclose(load_run(tmp_path, step="last").output_bias, trained.output_bias)
    (tmp_path / "results.json").unlink()
    assert load_run(tmp_path).step == 0


@pytest.mark.parametrize("min_steps", [0, 100])
def test_a_short_text_gets_the_epochs_that_reach_min_steps(min_steps, tiny, poems):
    task = LanguageModelling(
        tiny("gpt", data__path=poems, epochs=1, min_steps=min_steps), None, None
    )
    task.recipe((phases := []).append)
    epoch = task.windows.first_step(1)
    assert task.model.record_start == task.tokenizer.end_id
    assert phases[0].last_step(Progress()) == epoch * max(1, math.ceil(min_steps / epoch))


def test_a_child_on_its_parents_data_is_split_as_the_parent_was(trained, tiny):
    parent = load_run(trained.workdir)
    parent.config.data.unit = "line"
    assert parent_settings(tiny(), parent)["data.unit"] == "line"
    assert "data.unit" not in parent_settings(tiny(data__path="other.txt"), parent)
