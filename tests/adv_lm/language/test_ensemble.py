"""Ensembles of language models, held to the mean of their members' probabilities in float64."""

import json
import shutil

import numpy as np
import pytest

from adv_core import UserError, load_ensemble, load_run, train
from adv_core.cli import main
from adv_lm.language import evaluation, neural_cache
from adv_lm.language.data.sources import input_stream
from tests.adv_lm.language.test_chatting import RECORDS, configured
from tests.adv_lm.language.test_run import assert_same_scores_from_disk
from tests.adv_lm.reference import log_softmax
from tests.support import sentences, together, with_twin

LINES = sentences(30, seed=5)


@pytest.fixture(scope="module")
def members(tiny, tmp_path_factory):
    """An LSTM and a Transformer, on subwords."""
    shared = {"data__tokenizer": "subwords", "epochs": 1, "max_eval_batches": None}
    shared |= {"cache__tune_tokens": 200, "data__max_train_tokens": 2000}
    return [train(tiny(name, **shared), tmp_path_factory.mktemp(name)) for name in ("lm", "gpt")]


def probabilities(run, texts):
    """Of each target, by the softmax's formula."""
    logits = np.float64(run.hidden(texts)) @ np.float64(run.output_embedding).T
    targets = run.targets(texts)
    return np.exp(log_softmax(logits + np.float64(run.output_bias))[range(len(targets)), targets])


def test_score_and_evaluate_average_probabilities_and_not_their_logarithms(trained):
    runs = with_twin(trained)
    p = np.array([probabilities(run, LINES[0]) for run in runs])
    expected = np.log(p.mean(axis=0))
    assert expected.sum() != pytest.approx(np.log(p).mean(axis=0).sum(), rel=1e-4)
    ensemble = together(runs)
    assert ensemble.score(LINES[0])[0]["log_prob"] == pytest.approx(expected.sum(), rel=1e-5)
    assert ensemble.evaluate(LINES[0])["loss"] == pytest.approx(-expected.mean(), rel=1e-5)


@pytest.mark.slow
def test_score_gives_the_mean_of_the_members_probabilities(members, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("\n".join(LINES[:3]))
    main(["score", *(f"--workdir={run.workdir}" for run in members), f"--input={tmp_path}/in.txt"])
    found = [json.loads(line)["log_prob"] for line in capsys.readouterr().out.splitlines()]
    means = [np.mean([probabilities(run, text) for run in members], axis=0) for text in LINES[:3]]
    assert found == pytest.approx([np.log(p).sum() for p in means], rel=1e-5)


@pytest.mark.slow
def test_evaluate_gives_that_mean_on_one_stream_and_names_the_members(members):
    text = " ".join(LINES)  # longer than either member's window
    p = np.mean([probabilities(run, text) for run in members], axis=0)
    assert_same_scores_from_disk(together(members), [text])
    found = together(members).evaluate(text)
    assert found["tokens"] == len(p) > 100
    assert found["loss"] == pytest.approx(-np.log(p).mean(), rel=1e-5)
    assert found["bits_per_byte"] == pytest.approx(-np.log2(p).sum() / len(f"{text}\n".encode()))
    assert found["ensemble"] == [{"workdir": str(x.workdir), "step": x.step} for x in members]
    assert "step" not in found


@pytest.mark.slow
@pytest.mark.parametrize("cap", [None, 2])
def test_members_with_different_windows_meet_at_the_same_tokens_of_each_column(cap, members):
    stream = members[0].dataset.stream("train", members[0].vocabulary).head(3 * 150)
    models = [evaluation.StaticModel(run.model, run.params, columns=3) for run in members]
    columns = np.append(stream.start_id, stream[:])[150 * np.arange(3)[:, None] + np.arange(151)]
    measure = evaluation.log_probabilities
    p = [np.exp(evaluation.measure_lines(x.model, x.params, columns, measure)) for x in members]
    steps = 150 if cap is None else 12 + 6  # two of the Transformer's windows
    score = evaluation.evaluate_together(models, stream, cap)
    assert score.tokens == 3 * steps
    assert score.loss == pytest.approx(-np.log(np.mean(p, axis=0)[:, :steps]).mean(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "cache"), [(True, False), (False, True), (True, True)])
def test_each_member_adapts_as_it_would_alone(dynamic, cache, members, monkeypatch):
    monkeypatch.setattr("adv_lm.language.adaptation.hedged", lambda _, adapted: adapted)
    monkeypatch.setattr(neural_cache, "tune", lambda _: neural_cache.Settings(250, 0.5, 0.2))
    found = together(members).evaluate(LINES, dynamic=dynamic, cache=cache)
    stream, p = input_stream(LINES, members[0].config.data, members[0].vocabulary), []
    for run, entry in zip(members, found["ensemble"], strict=True):
        model = run._adaptation.learner if dynamic else run._adaptation.static
        batches = list(model.measure(stream, None, neural_cache.predictions))
        log_p = np.concatenate([batch.log_p for batch in batches], dtype=np.float64)
        if cache:
            log_p, _ = neural_cache.with_cache(batches, neural_cache.Settings(**entry["cache"]))
        alone = run.evaluate(LINES, dynamic=dynamic, cache=cache)
        assert alone["loss"] == pytest.approx(-log_p.mean(), rel=1e-5)
        assert entry.get("dynamic") == alone.get("dynamic")
        p.append(np.exp(log_p))
    assert found["loss"] == pytest.approx(-np.log(np.mean(p, axis=0)).mean(), rel=1e-6)


@pytest.mark.slow
def test_a_member_that_diverges_costs_the_ensemble_at_most_one_percent(members, tmp_path):
    broken = load_run(shutil.copytree(members[0].workdir, tmp_path / "run"))
    broken.keep(f"evaluation/dynamic_settings_{broken.step}.json", b'{"rate": NaN}')
    ensemble = together([members[1], broken])
    plain, adapted = (ensemble.evaluate(LINES, dynamic=x)["perplexity"] for x in (False, True))
    assert plain < adapted < 1.01 * plain


@pytest.mark.slow
def test_another_vocabulary_or_held_out_text_is_refused(members, trained, tmp_path):
    with pytest.raises(UserError, match=f"{trained.workdir} has another vocabulary"):
        together([members[0], trained])
    path = shutil.copytree(members[1].workdir, tmp_path / "other") / "config.json"
    path.write_text(path.read_text().replace(members[1].dataset.fingerprint, "0"))
    with pytest.raises(UserError, match="other has other training or held-out text"):
        load_ensemble([members[0].workdir, path.parent]).evaluate(split="valid")


@pytest.mark.slow
def test_an_ensemble_on_chats_scores_the_answers(tmp_path):
    runs = [train(configured(x, epochs=1), tmp_path / x, data=RECORDS) for x in ("lm", "gpt")]
    p = np.mean([probabilities(run, RECORDS[:5]) for run in runs], axis=0)
    found = together(runs).evaluate(RECORDS[:5])
    assert found["loss"] == pytest.approx(-np.log(p).mean(), rel=1e-5)
    twice, once = together([runs[1]] * 2).evaluate(), runs[1].evaluate()
    for name in ("tokens", "bits_per_byte", "partial"):
        assert twice[name] == pytest.approx(once[name], rel=1e-5)
    with pytest.raises(UserError, match="writes no answers"):
        together(runs).evaluate(generate=True)
