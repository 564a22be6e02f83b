"""`compare` and `report`."""

import json
import re
import shutil
from html.parser import HTMLParser

import pytest

from adv_core import load_config, load_run
from adv_core.analysis.comparison import _arms
from adv_core.cli import main
from adv_core.registry import find_task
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


def test_arms_are_every_combination_and_a_list_is_one_value():
    arms = _arms(load_config("lm"), ["model.layer_sizes=(8,4),[4]", "adversary.gate=False,True"])
    assert [(arm.model.layer_sizes, arm.adversary.gate) for arm in arms.values()] == [
        (sizes, gate) for sizes in [(8, 4), (4,)] for gate in [False, True]
    ]


@pytest.mark.parametrize(
    ("name", "adversary", "switch"),
    [
        ("lm", {"alpha": 0.002}, "adversary.alpha=0,0.002"),
        ("lm", {"alpha": 0.0, "epsilon": 0.02}, "adversary.epsilon=0,0.02"),
        ("lm:baseline", {}, "adversary.alpha=0,0.005"),
        ("gpt2", {}, "adversary.margin=0,0.05"),
        ("nmt", {}, "adversary.alpha=0,0.005"),
        ("adm", {}, "adversary.negatives=none,generator"),
    ],
)
def test_by_default_only_the_adversary_changes(name, adversary, switch):
    config = load_config(name)
    config.adversary.update(adversary)
    assert find_task(config.task).adversary_switch(config) == switch


def test_both_arms_of_the_default_document_model_are_autoencoders():
    config = load_config("adm")
    assert find_task(config.task).adversary_settings(config) == {"model.kind": "autoencoder"}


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
