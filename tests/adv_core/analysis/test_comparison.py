"""`compare` and `report`."""

import json
import re
import shutil
from html.parser import HTMLParser

import pytest

from adv_core import load_config, load_run
from adv_core.analysis.arms import plan_arms
from adv_core.analysis.comparison import _adversary_settings
from adv_core.cli import main
from adv_core.config import find_task
from tests.models import flags_of, write_data
from tests.stored_runs import FOLDER
from tests.support import assert_same_bits, snapshot


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [dict(attributes)] * (tag == "img")

    def handle_data(self, text):
        self.texts.append(text)


def outcome(workdir, capsys):
    """What `compare` has printed and stored, and its report."""
    out = capsys.readouterr().out
    main(["report", f"--workdir={workdir}"])
    capsys.readouterr()
    stored = json.loads((workdir / "comparison.json").read_bytes())
    return out, stored, Page(workdir / "report.html")


def test_arms_are_every_combination_and_a_list_is_one_value():
    vary = ["model.layer_sizes=(8,4),[4]", "adversary.gate=False,True"]
    arms = [one for arm in plan_arms(load_config("lm"), vary, []) for one in arm.values()]
    assert [(arm.model.layer_sizes, arm.adversary.gate) for arm in arms] == [
        (sizes, gate) for sizes in [(8, 4), (4,)] for gate in [False, True]
    ]


@pytest.mark.parametrize(
    ("name", "adversary", "switch"),
    [
        ("lm", {"alpha": 0.002}, "adversary.alpha=0,0.002"),
        ("lm", {"alpha": 0.0, "epsilon": 0.02}, "adversary.epsilon=0,0.02"),
        ("lm:baseline", {}, "adversary.alpha=0,0.005"),
        ("gpt2", {}, "adversary.margin=0,0.05"),
        ("nmt", {}, "adversary.margin=0,1.5"),
        ("iwslt14_base", {}, "adversary.alpha=0,0.005"),
        ("adm", {}, "adversary.negatives=none,generator"),
    ],
)
def test_by_default_only_the_adversary_changes(name, adversary, switch):
    config = load_config(name)
    config.adversary.update(adversary)
    assert find_task(config.task).adversary_switch(config) == switch


def test_the_users_own_keys_hold_against_the_adversarys_settings(monkeypatch):
    config = load_config("adm")
    suited = {"model.kind": "autoencoder", "steps": 7, "model.size": 3, "seed": config.seed}
    monkeypatch.setattr(find_task(config.task), "adversary_settings", lambda _: suited)
    changed = _adversary_settings(config, given_keys=["steps", "model.kind"])
    assert changed == {"model.kind": "autoencoder", "model.size": 3}


def test_the_answer_says_that_the_generator_was_tested_on_the_autoencoder(tmp_path, capsys):
    flags = ["--config=adm:tiny", f"--config.data.path={write_data('adm', tmp_path)}"]
    flags += ["--config.max_steps=0", "--config.figures=False", "--seeds=1"]
    main(["compare", *flags, f"--workdir={tmp_path / 'ab'}"])
    out, stored, page = outcome(tmp_path / "ab", capsys)
    assert stored["adversary_settings"]["model.kind"] == "autoencoder"
    assert "generator was tested on the autoencoder" in out
    assert all(f"{key}={value}" in out for key, value in stored["adversary_settings"].items())
    assert out.partition("\n\n")[0] in page.texts


@pytest.mark.parametrize("rates", [("1e38", "0.01", "0.02"), ("1e38", "2e38")])
def test_a_sweep_goes_on_past_a_diverged_arm_and_does_not_train_it_again(rates, tmp_path, capsys):
    changes = {"adversary.negatives": "none", "max_steps": 1}
    command = ["compare", *flags_of("adm", write_data("adm", tmp_path), **changes), "--seeds=1"]
    command += [f"--vary=optimizer.learning_rate={','.join(rates)}", f"--workdir={tmp_path / 'ab'}"]
    main(command)
    out, stored, page = outcome(tmp_path / "ab", capsys)
    diverged = [arm["diverged"] for arm in stored["arms"].values()]
    assert diverged == [[0] if float(rate) > 1 else [] for rate in rates]
    assert "optimizer.learning_rate=1e+38 diverged with 1 of 1 seeds" in out
    assert ("=0.02 in place of optimizer.learning_rate=0.01" in out) == ("0.01" in rates)
    assert out.partition("\n\n")[0].strip() in page.texts

    main(command)
    again = capsys.readouterr()
    assert again.out == out
    assert "Training on" not in again.err
    with pytest.raises(SystemExit):  # what diverged was another config
        main([*command, "--config.model.leak=0.3"])
    assert "another config" in capsys.readouterr().err


@pytest.mark.slow
def test_words_get_no_verdict_against_subwords_even_in_an_earlier_releases_file(tmp_path, capsys):
    data, workdir = write_data("lm", tmp_path), tmp_path / "ab"
    flags = ["--config=lm:tiny", f"--config.data.path={data}", "--config.max_steps=0", "--seeds=1"]
    main(["compare", *flags, "--vary=data.tokenizer=subwords,words", f"--workdir={workdir}"])
    out, stored, page = outcome(workdir, capsys)
    assert re.search("left out where the arms differ in .*the validation tokens", out)
    assert "difference" not in stored["arms"]["data.tokenizer=words"]["figures"]["valid_perplexity"]
    assert page.texts.count("valid_perplexity") == 2  # each in a table of its own

    del stored["mismatches"], stored["adversary_settings"]
    for arm in stored["arms"].values():
        del arm["diverged"]
    (workdir / "comparison.json").write_text(json.dumps(stored))
    data.unlink()
    _, _, page = outcome(workdir, capsys)
    assert any(text.startswith("We cannot tell which arm is better") for text in page.texts)
    assert page.texts.count("valid_perplexity") == 2


def test_a_comparison_pairs_its_runs_reuses_them_and_has_a_report(corpus, tmp_path, capsys):
    flags = ["compare", "--config=lm:tiny", f"--config.data.path={corpus}", f"--workdir={tmp_path}"]
    main([*flags, "--config.max_steps=0", "--seeds=1"])
    assert capsys.readouterr().out.startswith("We cannot tell what the adversary does: ")
    off, on = sorted(tmp_path.glob("*/seed-0"), key=lambda p: load_run(p).config.adversary.alpha)
    assert_same_bits(load_run(off).params, load_run(on).params)

    main([*flags, "--config.max_steps=5", "--seeds=2"])
    out = capsys.readouterr().out
    ours, theirs = (
        [load_run(arm.parent / f"seed-{n}").results["test_perplexity"] for n in range(2)]
        for arm in (on, off)
    )
    stored = json.loads((tmp_path / "comparison.json").read_bytes())
    figure = stored["arms"][on.parent.name]["figures"]["test_perplexity"]
    assert figure["values"] == ours != theirs
    assert figure["difference"] == pytest.approx((sum(ours) - sum(theirs)) / 2)
    assert re.match(r".*adversary.*: validation bits per byte changes .*95% interval", out)
    assert not set("{_") & set(out)

    before = snapshot(on.parent), snapshot(off.parent)
    main([*flags, "--config.max_steps=5", "--seeds=2"])
    assert capsys.readouterr().out == out
    with pytest.raises(SystemExit):
        main([*flags, "--config.max_steps=4", "--seeds=3"])
    assert "cannot lower that to 4" in capsys.readouterr().err
    assert (snapshot(on.parent), snapshot(off.parent)) == before
    main(["report", f"--workdir={tmp_path}"])
    texts = [text for text in Page(tmp_path / "report.html").texts if text.strip()]
    assert texts[texts.index("Comparison") + 1] == out.splitlines()[0]
    assert {"mean cosine between embeddings", "Samples"} <= set(texts)


@pytest.mark.parametrize(
    ("model", "section"), [("lm", "Samples"), ("nmt", "Translations"), ("adm", "Retrieval")]
)
def test_a_report_needs_no_corpus_loads_nothing_and_keeps_text_as_text(model, section, tmp_path):
    workdir = shutil.copytree(FOLDER / "1" / model, tmp_path / '<script>"$x^$')
    main(["report", f"--workdir={workdir}"])
    page = Page(workdir / "report.html")
    assert {section, "Learning curves", workdir.name} <= set(page.texts)
    assert not page.tags & {"script", "link", "a", "iframe"}
    assert len(page.images) >= 3
    assert all(image["alt"] and image["src"].startswith("data:") for image in page.images)
