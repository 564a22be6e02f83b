import json

import numpy as np
import pytest
import tokenizers

from adv_core import UserError, train
from adv_core.analysis.comparison import compare
from adv_core.training import checked_config
from tests.adv_lm.gpt import reference
from tests.support import assert_same_run, logged

LINE = "the keeper sketches a façade at dawn ."


@pytest.fixture(scope="module")
def gpt(tiny, tmp_path_factory):
    return train(tiny("gpt"), tmp_path_factory.mktemp("gpt"))


def test_it_learns_and_a_run_stopped_within_a_dispatch_resumes_exactly(gpt, tiny, tmp_path):
    assert gpt.results["test_bits_per_byte"] < 1
    train(tiny("gpt", max_steps=13), tmp_path)
    train(tiny("gpt"), tmp_path)
    assert_same_run(tmp_path, gpt)


def test_a_model_trained_from_scratch_is_exported_with_its_tokenizer(gpt, tmp_path):
    gpt.export(tmp_path, format="transformers")
    ids = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(f"{LINE}\n").ids
    start = json.loads((tmp_path / "config.json").read_bytes())["bos_token_id"]
    expected = reference.log_probabilities(*reference.read_model(tmp_path), [start, *ids])
    assert gpt.score(LINE)[0]["log_prob"] == pytest.approx(expected.sum(), abs=1e-4)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    with pytest.raises(UserError, match="new or empty folder"):
        gpt.export(tmp_path, format="transformers")


def test_a_child_run_with_another_window_keeps_its_parents_positions(gpt, tiny, tmp_path):
    child = train(tiny("gpt", init_from=str(gpt.workdir), window__length=20, max_steps=0), tmp_path)
    assert child.score(LINE) == gpt.score(LINE)


@pytest.mark.parametrize(("name", "key"), [("gpt", "dropout.recurrent"), ("gpt2", "model.layers")])
def test_a_key_without_effect_cannot_be_compared(name, key, tiny, tmp_path):
    with pytest.raises(UserError, match="no effect"):
        compare(tiny(name), str(tmp_path), 1, [f"{key}=0,1"], None)


def test_an_lstm_is_not_exported_as_a_transformer(trained, tmp_path):
    with pytest.raises(UserError, match=r"model\.body=transformer"):
        trained.export(tmp_path / "model", format="transformers")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_mixture_on_bytes_trains_alike_on_eight_devices(tiny, tmp_path, use_devices):
    keys = {"model__experts": 2, "model__layers": 1, "data__tokenizer": "bytes", "max_steps": 10}
    losses = []
    for devices in (1, 8):
        use_devices(devices)
        run = train(tiny("gpt", **keys), tmp_path / str(devices))
        losses.append([*(line["loss"] for line in logged(run.workdir)), run.evaluate()["loss"]])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert run.results["test_bits_per_byte"] == pytest.approx(losses[1][-1] / np.log(2))


@pytest.mark.slow
def test_compare_and_both_ways_to_adapt_work_with_it(tiny, tmp_path):
    config = tiny("gpt", dynamic__enabled=True, cache__enabled=True, max_eval_batches=None)
    arms = compare(config, str(tmp_path), 1, [], None)["arms"]
    assert list(arms) == ["adversary.margin=0.0", "adversary.margin=0.05"]
    metrics = {name: x["mean"] for name, x in arms["adversary.margin=0.05"]["figures"].items()}
    assert metrics["adversary_drop"] == pytest.approx(0.05, rel=1e-4)  # summed in float32
    for method in ("dynamic", "cache", "dynamic_cache"):
        assert metrics[f"valid_{method}_perplexity"] < 1.01 * metrics["valid_perplexity"]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gpt", {"model__heads": 5}, "multiple of"),
        ("gpt", {"model__context": 64}, "never train"),
        ("gpt", {"data__tokenizer": "bytes", "data__subwords": 300}, r"data\.subwords needs"),
        ("gpt", {"data__max_vocabulary": 100}, "256 bytes"),
        ("gpt2", {"data__tokenizer": "words"}, "tokenizer=subwords"),
        ("gpt2", {"data__max_vocabulary": 999}, "brings its tokenizer"),
        ("lm", {"model__layers": 3}, r"takes model\.layer_sizes"),
        ("lm", {"model__pretrained": "gpt2"}, "config=gpt2"),
    ],
)
def test_keys_that_cannot_work_together_are_refused(name, keys, message, tiny):
    with pytest.raises(UserError, match=message):
        checked_config(tiny(name, **keys))
