"""`--tune` and `--jobs`."""

import json
import re
import shlex

import pytest

from adv_core import UserError, compare, load_config
from adv_core.analysis.arms import plan_arms
from adv_core.analysis.reporter import find_reporter
from adv_core.analysis.search import choose, describe_search
from adv_core.cli import main
from adv_core.config import find_task, with_overrides
from tests.adv_core.analysis.test_comparison import outcome
from tests.models import flags_of, write_data


def planned(name, tune, vary=(), **given):
    given = {f"adversary.{key}": text for key, text in given.items()}
    config = with_overrides(load_config(name), given)
    arms = plan_arms(config, vary, tune, given)
    for arm in arms:
        for setting in arm.values():
            find_task(config.task).check_config(setting)
    return arms


def strengths(arm):
    """Each setting's strengths that are not 0."""
    keys = ("alpha", "epsilon", "margin", "input_epsilon")
    return [{k: x.adversary[k] for k in keys if x.adversary[k]} for x in arm.values()]


@pytest.mark.parametrize("name", ["lm", "gpt", "nmt"])
@pytest.mark.parametrize("kind", ["alpha", "epsilon", "margin", "input_epsilon"])
def test_a_tuned_strength_replaces_the_configs_and_the_plain_arm_stays_plain(name, kind):
    plain, other = planned(name, [f"adversary.{kind}=0,0.5,3"])
    assert strengths(plain) == [{}]
    assert strengths(other) == [{kind: 0.5}, {kind: 3.0}]


def test_a_strength_that_the_user_gave_or_varied_is_kept():
    tune = ["adversary.input_epsilon=1,2"]
    both = [{"alpha": 0.1, "input_epsilon": size} for size in (1, 2)]
    assert [*map(strengths, planned("lm", tune, alpha="0.1"))] == [[{}], both]
    assert [*map(strengths, planned("lm", tune, ["adversary.alpha=0.1,0"]))] == [both, [{}]]
    assert strengths(planned("lm", tune, alpha="0")[1]) == [{"input_epsilon": x} for x in (1, 2)]


def test_an_arm_is_tuned_only_in_the_keys_that_it_uses():
    tune = ["sampled_softmax.words=8,16", "dropout.output=0.2,4e-1"]
    full, sampled = planned("lm", tune, ["sampled_softmax.share=0,1"])
    assert list(full) == [f"sampled_softmax.share=0.0,dropout.output={x}" for x in (0.2, 0.4)]
    assert [(x.dropout.output, x.sampled_softmax.words) for x in sampled.values()] == [
        (rate, words) for rate in (0.2, 0.4) for words in (8, 16)
    ]
    off, on = planned("nmt", ["r_drop=1,5"], ["r_drop=0,3"])
    assert (list(off), list(on)) == (["r_drop=0.0"], ["r_drop=1.0", "r_drop=5.0"])


def test_both_arms_get_a_tuned_strength_if_they_differ_in_something_else():
    for arm in planned("lm", ["adversary.margin=1,2"], ["optimizer.name=adamw,muon"]):
        assert strengths(arm) == [{"margin": 1}, {"margin": 2}]


IDEA = """
from adv_core import load_config
from adv_lm.registry import register_loss

@register_loss("idea")
def idea(tokens, size=1.0):
    return tokens.cross_entropy(margin=size)

def get_config(variant=""):
    config = load_config("lm:tiny")
    config.loss.name, config.loss.options = "idea", {"size": 2.0}
    return config
"""


def test_a_registered_loss_is_tuned_against_the_plain_one(tmp_path):
    (tmp_path / "idea.py").write_text(IDEA)
    tune = ["loss.options.size=0.5,1", "adversary.input_epsilon=1,2"]
    plain, other = planned(tmp_path / "idea.py", tune)
    assert (list(plain), strengths(plain)) == (["loss.name=cross_entropy"], [{}])
    assert [x.loss.options.size for x in other.values()] == [0.5, 1, 0.5, 1]
    with pytest.raises(UserError, match=r"adversary\.margin, which has no effect"):
        planned(tmp_path / "idea.py", ["adversary.margin=1,2"])


@pytest.mark.parametrize(
    ("tune", "vary", "message"),
    [
        (["epochs=1"], [], "--tune takes a key and two values"),
        (["seed=1,2"], [], "cannot take seed"),
        (["epochs=1,2", "epochs=3,4"], [], "epochs twice"),
        (["dropout.word=0.1,1e-1"], [], "dropout.word=0.1 twice"),
        (["dropout.wrod=0,0.1"], [], "Did you mean dropout.word"),
        (["sampled_softmax.words=8,16"], [], "no effect"),
        (["epochs=1,2"], ["epochs=3,4"], "two arms the same"),
        (["adversary.gate=True,False"], [], "--config.adversary.gate cannot set it"),
    ],
)
def test_a_mistake_in_the_grid_is_refused(tune, vary, message):
    with pytest.raises(UserError, match=message):
        planned("lm", tune, vary, gate="True")


def searched(scores, task="translation", key="valid_bleu", found=()):
    """One arm over dropouts of 0, 0.1 and so on, whose test scores rank the other way."""
    arm = {str(n): {"dropout": n / 10, "steps": 5} for n in range(len(scores))}
    metrics = {str(n): {key: x, "test_bleu": -x} for n, x in enumerate(scores) if x is not None}
    return choose([arm], metrics, found, find_reporter(task))


@pytest.mark.parametrize(
    ("scores", "best", "edges"),
    [
        ([1, 3, 2], "1", {}),
        ([1, 2, 3], "2", {"dropout": "highest"}),
        ([3, 2, 1], "0", {}),  # no dropout is lower
        ([1, 2, None], "1", {}),  # a higher one was tried, and diverged
    ],
)
def test_the_best_validation_score_is_chosen_and_an_edge_is_named(scores, best, edges):
    search = searched(scores)
    chosen = {name: one["edges"] for name, one in search["trials"].items() if one["chosen"]}
    assert chosen == {best: edges}
    assert "test" not in json.dumps(search)
    text = str(describe_search(search | {"seed": 0}, find_reporter("translation")))
    assert ("has the highest dropout" in text) == bool(edges)
    assert ("diverged" in text) == (None in scores)


def test_an_option_may_be_unset_or_a_word_in_some_settings():
    arm = {"a": {}, "b": {"size": "auto"}, "c": {"size": 1}, "d": {"size": 2}}
    metrics = {name: {"valid_bleu": score} for score, name in enumerate(arm)}
    trials = choose([arm], metrics, (), find_reporter("translation"))["trials"]
    assert trials["d"]["edges"] == {"size": "highest"}


def test_a_loss_is_best_where_it_is_lowest():
    assert searched([2, 1, 3], "lstm", "valid_perplexity")["trials"]["1"]["chosen"]


def test_a_search_needs_one_measure_and_a_run_that_ended():
    with pytest.raises(UserError, match="differ in the references"):
        searched([1, 2], found=[("valid_*", "the references")])
    with pytest.raises(UserError, match="Every setting of an arm diverged"):
        searched([None, None])


@pytest.mark.filterwarnings("ignore:overflow")
def test_jobs_run_the_search_and_then_fresh_seeds_and_compare_gathers_them(tmp_path, capsys):
    workdir, changes = tmp_path / "it's $a b", {"adversary.negatives": "none", "max_steps": 1}
    command = ["compare", *flags_of("adm", write_data("adm", tmp_path), **changes), "--seeds=1"]
    command += ["--vary=optimizer.weight_decay=0,0.1", f"--workdir={workdir}"]

    def run_jobs():
        main([*command, "--jobs"])
        jobs = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
        for words in jobs:
            main(words[words.index("compare") :])
        assert not capsys.readouterr().out
        return [re.sub(r"[^,]*=", "", words[-1]) for words in jobs]

    with pytest.raises(SystemExit):  # only a later trial is wrong
        main([*command, "--tune=batch_size=15,-1"])
    assert not workdir.exists()

    command.append("--tune=optimizer.learning_rate=1e38,0.01")
    assert run_jobs() == [f"{x},{rate}/seed-0" for x in (0.0, 0.1) for rate in ("1e%2B38", 0.01)]
    assert run_jobs() == ["0.0,0.01/seed-1", "0.1,0.01/seed-1"]
    assert run_jobs() == []
    before = {path: path.stat().st_mtime_ns for path in workdir.rglob("config.json")}
    main(command)
    out, stored, page = outcome(workdir, capsys)
    assert before == {path: path.stat().st_mtime_ns for path in workdir.rglob("config.json")}
    assert (stored["seeds"], stored["search"]["seed"]) == ([1], 0)
    assert out.index("in place of") < out.index("The search tried") < out.index("diverged")
    assert "has the lowest optimizer.learning_rate" in out
    assert {"Search", "diverged", "chosen"} <= set(page.texts)


@pytest.mark.slow
def test_after_an_edit_of_a_loss_no_old_result_stands(corpus, tmp_path):
    def compared(expression):
        (tmp_path / "idea.py").write_text(IDEA.replace("margin=size)", expression))
        config = load_config(tmp_path / "idea.py")
        config.data.path, config.max_steps = str(corpus), 2
        return compare(config, tmp_path / "ab", seeds=1)["arms"]["loss.name=idea"]

    assert compared("margin=size) * float('nan')")["diverged"] == [0]
    with pytest.raises(UserError, match=r"code of loss\.name=idea has changed"):
        compared("margin=size)")
