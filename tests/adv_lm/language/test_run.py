import shutil

import jax
import numpy as np
import pytest

from adv_core import UserError, load_run, train
from adv_core.analysis.reporter import find_reporter
from adv_lm import losses
from adv_lm.language import evaluation
from tests.adv_lm import reference
from tests.stored_runs import FOLDER
from tests.support import assert_same_bits, sentences, together, with_twin

LINE = "the keeper sketches a façade at dawn ."


def test_the_tiny_model_learns_the_grammar(trained):
    assert trained.results["test_perplexity"] < len(trained.vocabulary) / 4
    right, wrong = trained.score([LINE, " ".join(reversed(LINE.split()))])
    assert right["log_prob"] > wrong["log_prob"] + 5


def log_prob_by_formula(run, line):
    ids = np.append(0, run.targets(line))[None]
    params, state = reference.float64((run.params, run.model.initial_state(1)))
    return -reference.language_model_loss(params, ids[:, :-1], ids[:, 1:], state) * (ids.size - 1)


def test_lines_are_scored_independently_and_in_order(trained):
    long = " ".join(sentences(30))
    scores = trained.score([LINE, "", "okapi  tapir", long, *sentences(20), LINE])
    assert scores[0] == scores[-1] == trained.score(LINE)[0]
    assert [(s["tokens"], s["unknown"]) for s in scores[:3]] == [(9, 0), (1, 0), (3, 2)]
    assert scores[2]["log_prob"] == trained.score("<unk> <unk>")[0]["log_prob"]
    assert scores[3]["log_prob"] == pytest.approx(log_prob_by_formula(trained, long), rel=1e-5)
    assert trained.score([]) == []


def assert_same_scores_from_disk(run, texts):
    """Holds the way in which the longest texts are scored to that of all others."""
    batched = run.score(texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("adv_lm.language.run._LONGEST_BATCHED", 5)
        patch.setattr("adv_lm.language.evaluation._TOKENS_PER_SUM", 7)
        assert run.score(texts) == [pytest.approx(score, rel=1e-5) for score in batched]


def test_a_text_too_long_for_memory_scores_as_any_other(trained):
    texts = [" ".join(sentences(30)), "the", "okapi  <unk>\n\nokapi <|endoftext|> ", " " * 9]
    assert_same_scores_from_disk(trained, texts)
    assert_same_scores_from_disk(together(with_twin(trained)), texts)


def test_long_lines_get_only_the_rows_that_they_need(trained, monkeypatch):
    measure, sizes = evaluation._measure_window, []

    def counted(*arguments):
        sizes.append(arguments[-1].size)
        return measure(*arguments)

    monkeypatch.setattr(evaluation, "_measure_window", counted)
    lines = [" ".join(sentences(count)) for count in (300, 100, 110, 90)]
    scores = trained.score(lines)
    assert sum(sizes) < 1.5 * sum(score["tokens"] for score in scores)
    expected = [log_prob_by_formula(trained, line) for line in lines]
    assert [score["log_prob"] for score in scores] == pytest.approx(expected, rel=1e-5)


def test_hidden_vectors_feed_the_pure_losses(trained):
    texts = sentences(3)
    hidden, targets, bias = trained.hidden(texts), trained.targets(texts), trained.output_bias
    arguments = hidden, trained.output_embedding, targets
    loss = jax.jit(losses.adversarial_cross_entropy)(*arguments, 0, bias=bias)
    assert -loss.sum() == pytest.approx(sum(s["log_prob"] for s in trained.score(texts)), rel=1e-5)


def test_a_mixtures_vectors_feed_the_pure_losses():
    run = load_run(FOLDER / "1" / "lm")
    arguments = run.hidden(LINE), run.prior_logits(LINE), run.output_embedding, run.targets(LINE)
    loss = jax.jit(losses.adversarial_mos_cross_entropy)(*arguments, 0, bias=run.output_bias)
    assert -loss.sum() == pytest.approx(run.score(LINE)[0]["log_prob"], rel=1e-5)


def test_samples_continue_the_prompt_and_follow_the_seed(trained):
    text = trained.generate("okapi\nour guide", length=30, seed=1)
    assert text.startswith("okapi\nour guide ")
    assert len(text.replace("\n", " <eos> ").split()) == 34
    assert text == trained.generate("okapi\nour guide", length=30, seed=1)
    assert text != trained.generate("okapi\nour guide", length=30, seed=2)


def test_temperature_zero_takes_the_likeliest_word(trained):
    logits = trained.hidden("our")[1] @ trained.output_embedding.T + trained.output_bias
    expected = f"our {trained.vocabulary[int(logits.argmax())]}"
    assert trained.generate("our", length=1, temperature=0) == expected


def test_evaluate_repeats_the_results_and_reports_unknown_words(trained):
    assert trained.evaluate()["perplexity"] == trained.results["test_perplexity"]
    assert trained.evaluate(split="valid")["perplexity"] == trained.results["valid_perplexity"]
    assert not trained.results["partial"]
    figures, (score,) = trained.evaluate("the okapi counts"), trained.score("the okapi counts")
    assert (figures["tokens"], figures["unknown_share"]) == (4, 0.25)
    assert figures["loss"] == pytest.approx(-score["log_prob"] / 4, rel=1e-5)
    assert trained.evaluate(sentences(500))["partial"]


def test_perplexity_by_frequency_is_that_of_each_bands_words(tiny, tmp_path):
    words = [f"w{n}" for n in range(1200)]
    files = {"train": [*words[:100], *words[:1000], *words], "valid": ["w97 w98 w997 w998 w1100"]}
    for split, lines in (files | {"test": ["w0"]}).items():
        (tmp_path / f"{split}.txt").write_text("\n".join(lines) + "\n")
    changes = {"data__max_vocabulary": None, "evaluation__valid_columns": 1, "max_steps": 5}
    run = train(tiny(data__path=str(tmp_path), **changes), tmp_path / "run")
    hidden, targets = np.float64(run.hidden(files["valid"])), run.targets(files["valid"])
    table, bias = reference.float64((run.output_embedding, run.output_bias))
    loss = reference.cross_entropy(hidden, table, targets, 0, bias)
    bands = {"top_100": targets < 100, "rest": targets >= 1000}
    bands["next_900"] = ~(bands["top_100"] | bands["rest"])
    found = find_reporter(run.config.task).metrics(run)
    for name, is_in in bands.items():
        expected = np.exp(loss[is_in].mean())
        assert found[f"valid_perplexity_by_frequency.{name}"] == pytest.approx(expected, rel=1e-5)


def test_a_band_with_no_validation_word_has_no_figure(trained):
    bands = [
        key for key in find_reporter(trained.config.task).metrics(trained) if "by_frequency" in key
    ]
    assert bands == ["valid_perplexity_by_frequency.top_100"]


def test_a_dynamic_evaluation_that_diverges_gives_the_plain_score(trained, tmp_path):
    untuned = shutil.ignore_patterns("dynamic_*")
    run = load_run(shutil.copytree(trained.workdir, tmp_path / "run", ignore=untuned))
    run.config.dynamic.rate = 1e30
    found = run.evaluate(dynamic=True)
    assert found["dynamic"]["rate"] == 1e30
    assert found["perplexity"] == pytest.approx(run.results["test_perplexity"], rel=1e-3)


def test_a_moved_run_evaluates_dynamically_with_its_tuned_settings_and_no_corpus(
    tiny, corpus, tmp_path
):
    text = shutil.copy(corpus, tmp_path / "text.txt")
    run = train(tiny(data__path=str(text), dynamic__enabled=True), tmp_path / "run")
    assert run.results["dynamic_settings"]["rate"] != run.config.dynamic.rate
    assert run.results["valid_dynamic_perplexity"] < run.results["valid_perplexity"]
    text.unlink()
    moved = load_run((tmp_path / "run").rename(tmp_path / "moved"))
    assert_same_bits(moved.params, run.params)
    figures = moved.evaluate([LINE] * 20, dynamic=True)
    assert figures["dynamic"] == run.results["dynamic_settings"]
    assert figures["perplexity"] < moved.evaluate([LINE] * 20)["perplexity"]

    text.write_text("other words\n" * 100)
    with pytest.raises(UserError, match="not what the run"):
        moved.evaluate(split="test")


@pytest.mark.slow
def test_an_untied_head_serves_every_command(tiny, tmp_path):
    run = train(tiny(model__tied=False), tmp_path)
    head = run.params["output_embedding"]
    assert run.evaluate([LINE] * 20, dynamic=True)["loss"] < run.evaluate([LINE] * 20)["loss"]
    assert run.results["test_perplexity"] < len(run.vocabulary) / 4
    likeliest = run.vocabulary[int(np.argmax(run.hidden("our")[1] @ head.T + run.output_bias))]
    assert run.generate("our", length=1, temperature=0) == f"our {likeliest}"
    assert run.diversity()["mean_norm"] == pytest.approx(np.linalg.norm(head, axis=1).mean())
