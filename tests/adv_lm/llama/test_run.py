import json

import pytest
import tokenizers

from adv_core import train
from tests.adv_lm.llama import reference
from tests.support import assert_same_run, logged

LINE = "our guide counts"


@pytest.mark.slow
def test_it_learns_from_scratch_resumes_exactly_and_is_exported(tiny, tmp_path):
    def config(steps):
        return tiny("gpt", model__body="llama", model__key_value_heads=1, max_steps=steps)

    run = train(config(None), tmp_path / "whole")
    assert run.results["test_bits_per_byte"] < 1
    for steps in (13, None):
        train(config(steps), tmp_path / "parts")
    assert_same_run(tmp_path / "parts", run)

    folder = tmp_path / "model"
    run.export(folder, format="transformers")
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(f"{LINE}\n").ids
    start = json.loads((folder / "config.json").read_bytes())["bos_token_id"]
    expected = reference.log_probabilities(*reference.read_model(folder), [start, *ids])
    assert run.score(LINE)[0]["log_prob"] == pytest.approx(expected.sum(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"lora__rank": 2}], ids=["whole", "lora"])
def test_a_pretrained_model_trains_alike_on_eight_devices(keys, tiny, tmp_path, use_devices):
    folder, losses = str(reference.write_model(tmp_path / "model", "qwen2")), []
    keys = keys | {"model__pretrained": folder, "adversary__input_epsilon": 0.1, "max_steps": 4}
    for devices in (1, 8):
        use_devices(devices)
        run = train(tiny("gpt2", shard_state=devices > 1, **keys), tmp_path / str(devices))
        losses.append([*(line["loss"] for line in logged(run.workdir)), run.evaluate()["loss"]])
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
