import math

import pytest

from adv_core import load_config, load_run, train
from adv_core.analysis.reporter import find_reporter
from adv_lm import lstm
from tests.adv_lm.language.test_run import assert_same_scores_from_disk
from tests.support import sentences

LINE = "the keeper sketches a façade at dawn ."


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return train(tiny(data__tokenizer="subwords"), tmp_path_factory.mktemp("subwords"))


def test_only_the_configs_for_raw_text_default_to_subwords():
    names = ["lm", "gpt", "gpt2", "ptb_small", "ptb_awd", "ptb_mos", "wt2_awd", "wt2_mos"]
    assert [load_config(name).data.tokenizer for name in names] == ["subwords"] * 3 + ["words"] * 5
    assert lstm.default_config().data.tokenizer == "words"


def test_bits_per_byte_are_the_texts_log_probability_over_its_size(run):
    line = "Größe 日本語 🙂"
    (score,), metrics = run.score(line), run.evaluate(line)
    bits = -score["log_prob"] / math.log(2)
    assert metrics["bits_per_byte"] == pytest.approx(bits / 23, rel=1e-5)
    assert (score["unknown"], metrics["unknown_share"]) == (0, 0)
    test, size = run.evaluate(), len(run.dataset.splits["test"].values)
    assert run.results["test_bits_per_byte"] == test["bits_per_byte"]
    assert test["bits_per_byte"] == pytest.approx(
        test["loss"] * test["tokens"] / size / math.log(2)
    )


def test_a_text_too_long_for_memory_scores_as_any_other(run):
    assert_same_scores_from_disk(run, [f"Größe 日本語 🙂\n\n {LINE} ", " " * 9])


def test_a_capped_evaluation_counts_only_the_bytes_that_it_scored(run):
    lines = sentences(150)
    whole, capped = run.evaluate(lines[:50]), run.evaluate([*lines, *["語" * 50] * 99])
    assert (whole["partial"], capped["partial"]) == (False, True)
    assert capped["bits_per_byte"] == pytest.approx(whole["bits_per_byte"], rel=0.1)


def test_a_run_of_words_has_no_bits_per_byte(trained):
    assert not any("byte" in key for key in trained.results | trained.evaluate())


def test_perplexities_of_subwords_are_not_set_beside_the_published_ones(run):
    reporter, on_ptb = find_reporter(run.config.task), load_run(run.workdir)
    on_ptb.config.data.update(path="", name="ptb")
    assert reporter.published(on_ptb) is None


def test_a_sentence_scores_far_above_noise(run):
    sentence, noise = run.score([LINE, "xqz blorp fnarg wibble zzz qqq"])
    assert sentence["log_prob"] > noise["log_prob"] + 50


def test_a_sample_is_the_prompt_as_typed_and_then_text(run):
    prompt = "Okapi:  «日本»\n\tour guide"
    text = load_run(run.workdir).generate(prompt, length=30, top_k=3)
    assert text.startswith(prompt)
    assert set(text.removeprefix(prompt).split()[:-1]) <= set(" ".join(sentences(99)).split())


def test_a_child_run_takes_its_parents_tokenizer(run, trained, tiny, tmp_path):
    for parent, asked in ((run, "words"), (trained, "subwords")):
        config = tiny(data__tokenizer=asked, init_from=str(parent.workdir), max_steps=0)
        assert train(config, tmp_path / asked).score(LINE) == parent.score(LINE)
