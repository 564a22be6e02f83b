import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from adv_core import UserError, load_config, load_run, train
from adv_core.analysis.comparison import compare
from adv_core.plan import checked_config, with_settings
from adv_core.state import ModelState, TrainState
from adv_core.step import make_step
from adv_lm.hub import export
from adv_lm.hub.source import Pretrained
from adv_lm.language import evaluation
from adv_lm.language.model import LanguageModel
from adv_lm.language.task import LanguageModelling
from adv_lm.lora import ADAPTERS, Lora
from tests.adv_core.devices import test_hosts
from tests.adv_lm.gpt import reference as gpt2
from tests.adv_lm.llama import reference as llama
from tests.support import assert_same_bits, assert_same_run

LINE = "our guide counts"


def with_peft_adapters(tensors, folder):
    """A model's tensors with a `peft` folder's adapters added, as its settings say."""
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    adapters = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    merged = dict(tensors)
    for name in tensors:
        for target in settings["target_modules"]:
            if name.endswith(f".{target}.weight"):
                prefix = "base_model.model." + ("transformer." if name.startswith("h.") else "")
                a, b = (adapters.pop(f"{prefix}{name[:-7]}.lora_{x}.weight") for x in "AB")
                assert len(a) == settings["rank_pattern"].get(target, settings["r"])
                scale = settings["alpha_pattern"].get(target, settings["lora_alpha"]) / len(a)
                change = scale * np.float64(b) @ a
                merged[name] = tensors[name] + (change.T if settings["fan_in_fan_out"] else change)
    assert not adapters
    return merged


@pytest.mark.parametrize(
    ("reference", "targets"), [(llama, ""), (gpt2, "query, value,contract")], ids=["llama", "gpt2"]
)
def test_adapters_score_as_both_of_their_exports_do_in_float64(reference, targets, tmp_path):
    pretrained = Pretrained(str(reference.write_model(tmp_path / "base")))
    keys = {"lora.rank": 3, "lora.scale": 0.7, "lora.targets": targets}
    config = with_settings(load_config("llama"), pretrained.settings() | keys)
    tokenizer, random = pretrained.tokenizer(), np.random.default_rng(0)
    model = LanguageModel.from_config(config, len(tokenizer))
    params = pretrained.params(2)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0))[ADAPTERS]
    params[ADAPTERS] = jax.tree.map(lambda x: np.float32(random.normal(0, 0.3, x.shape)), shapes)
    ids = random.integers(300, size=20)
    (ours,) = evaluation.measure_lines(model, params, [ids], evaluation.log_probabilities, 1)

    for write in (export.write_model, export.write_adapters):
        (tmp_path / write.__name__).mkdir()
        write(tmp_path / write.__name__, config, params, tokenizer, pretrained.extras())
    base, settings = reference.read_model(tmp_path / "base")
    merged, _ = reference.read_model(tmp_path / "write_model")
    for tensors in (merged, with_peft_adapters(base, tmp_path / "write_adapters")):
        expected = reference.log_probabilities(tensors, settings, [1, *ids])
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert np.abs(ours - reference.log_probabilities(base, settings, [1, *ids])).max() > 0.1


def test_only_the_targets_get_adapters_and_an_unknown_one_is_refused():
    params, key = {name: {"kernel": np.ones((4, 5))} for name in ("up", "down")}, jax.random.key(0)
    adapters = Lora(2, 1.0, frozenset({"up"})).added_to(params, key)[ADAPTERS]
    assert jax.tree.map(np.shape, adapters) == {"up": {"a": (4, 2), "b": (2, 5)}}
    with pytest.raises(UserError, match="has q_proj, and this body's dense layers are down, up"):
        Lora(2, 1.0, frozenset({"up", "q_proj"})).added_to(params, key)


def test_adapters_need_trained_weights_and_a_transformer(tiny):
    with pytest.raises(UserError, match=r"set lora\.rank=0"):
        checked_config(tiny("llama", model__pretrained=""))
    with pytest.raises(UserError, match="this model is lstm"):
        LanguageModel.from_config(tiny("lm", lora__rank=2), 9)


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    """A run that began, lost its pretrained model's folder and resumed; and that model."""
    folder = llama.write_model(tmp_path_factory.mktemp("model"), "qwen2")
    keys = {"model__pretrained": str(folder), "optimizer__learning_rate": 0.02, "lora__rank": 4}
    workdir, base = tmp_path_factory.mktemp("tuned"), Pretrained(str(folder)).params(2)
    train(tiny("llama", max_steps=0, **keys), workdir)
    shutil.rmtree(folder)
    train(tiny("llama", max_steps=10, **keys), workdir)
    return load_run(workdir), base


def test_a_run_trains_only_its_adapters_and_stores_the_rest_once_in_its_own_type(tuned, tmp_path):
    run, base = tuned
    assert run.results["valid_perplexity"] < 0.8 * run.results["start_valid_perplexity"]
    assert_same_bits({key: run.params[key] for key in base}, base)
    assert run.params["embedding"].dtype.name == "bfloat16"
    checkpoints = run.workdir / "checkpoints"
    assert len(list(checkpoints.rglob("*.safetensors"))) == 1
    names = b"".join(path.read_bytes() for path in checkpoints.glob("*/*/_METADATA"))
    assert b"lora" in names
    assert b"kernel" not in names

    written = run.export(tmp_path / "adapters", format="peft")["parameters"]
    assert written == 2 * 4 * (2 * (16 + 32) + 2 * (16 + 16) + 3 * (16 + 24))
    settings = json.loads((tmp_path / "adapters" / "adapter_config.json").read_bytes())
    assert settings["base_model_name_or_path"] == run.config.model.pretrained


def test_the_step_takes_the_frozen_weights_as_arguments_and_lowers_for_accelerators(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # so that no CPU's path is taken
    config = tiny("llama", model__pretrained=str(llama.write_model(tmp_path)), precision="bfloat16")
    config = with_settings(config, LanguageModelling.starting_settings(config))
    task, phases, key = LanguageModelling(config, None, None), [], jax.random.key(0)
    task.recipe(phases.append)
    (phase,), layout = phases, phases[0].layout(config)
    trained, frozen = phase.split(task.adapt_weights(task.starting_weights()))
    state = TrainState.create(key, trained, ModelState(()), phase.objectives).replace(frozen=frozen)
    lower = jax.export.export(make_step(phase.objectives, layout), platforms=["tpu", "cuda"])
    program = lower(state, layout.shard(phase.batch_at(0))).mlir_module()
    assert re.search(r"@main\(.*tensor<2x16x24xbf16>", program)
    assert not re.search(r"dot_general.*HIGHEST", program)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "refusal"), [(4, ""), (2, "fit no model"), (0, "needs a run")])
def test_a_child_starts_as_its_parent_and_keeps_only_like_adapters(
    rank, refusal, tuned, tiny, tmp_path
):
    parent, _ = tuned
    config = tiny("llama", init_from=str(parent.workdir), lora__rank=rank, max_steps=0)
    child = train(config, tmp_path / "child")
    assert child.score(LINE)[0] == pytest.approx(parent.score(LINE)[0], abs=1e-4)
    if refusal:
        with pytest.raises(UserError, match=refusal):
            child.export(tmp_path / "adapters", format="peft")
    else:
        assert_same_bits(child.params, parent.params)
        child.export(tmp_path / "adapters", format="peft")


@pytest.mark.slow
@pytest.mark.parametrize("reference", [llama, gpt2], ids=["llama", "gpt2"])
def test_adapters_resume_exactly_through_averaging_and_a_second_phase(reference, tiny, tmp_path):
    keys = {"model__pretrained": str(reference.write_model(tmp_path / "model")), "epochs": 1}
    keys |= {"finetune__rounds": 1, "finetune__learning_rate": 1e-3, "precision": "bfloat16"}
    keys |= {"data__max_train_tokens": 200, "dropout__hidden": 0.1}
    whole = train(tiny("llama", **keys), tmp_path / "whole")
    for steps in (3, 12, None):
        train(tiny("llama", max_steps=steps, **keys), tmp_path / "parts")
    assert_same_run(tmp_path / "parts", whole)


@pytest.mark.slow
def test_the_runs_of_a_comparison_share_their_frozen_weights_and_can_adapt(tiny, tmp_path):
    keys = {"model__pretrained": str(llama.write_model(tmp_path / "model")), "epochs": 1}
    keys |= {"data__max_train_tokens": 200, "dynamic__enabled": True, "dynamic__tune": False}
    compare(tiny("llama", **keys), str(tmp_path / "runs"), 1, ["adversary.margin=0,0.05"], None)
    one, other = (tmp_path / "runs").rglob("*.safetensors")
    assert one.samefile(other)


@pytest.mark.slow
def test_two_hosts_store_and_restore_the_frozen_weights(corpus, tiny, tmp_path):
    folder = str(llama.write_model(tmp_path / "model"))
    expected = train(tiny("llama", model__pretrained=folder, max_steps=4), tmp_path / "one")
    keys = {"data.path": corpus, "model.pretrained": folder, "shard_state": True}
    flags = ["--config=llama:tiny", *(f"--config.{key}={value}" for key, value in keys.items())]
    for steps in (2, 4):
        test_hosts.finish(tmp_path, [*flags, f"--config.max_steps={steps}"])
    losses = test_hosts.losses(tmp_path / "0" / "run")
    assert losses == pytest.approx(test_hosts.losses(expected.workdir), rel=1e-4)
