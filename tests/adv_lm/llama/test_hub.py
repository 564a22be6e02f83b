"""Reading and writing the folders of the Llama family. `reference` stands in for PyTorch."""

import json

import huggingface_hub
import jax
import numpy as np
import pytest

from adv_core import UserError, load_config
from adv_core.config import flatten
from adv_core.plan import checked_config, with_settings
from adv_lm.hub import export
from adv_lm.hub.llama import LLAMA
from adv_lm.hub.source import Pretrained
from adv_lm.language import evaluation
from adv_lm.language.model import LanguageModel
from adv_lm.language.task import LanguageModelling
from tests.adv_lm.llama import reference
from tests.support import assert_same_bits

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("kind", reference.MODELS)
def test_an_export_is_the_model_that_was_imported(kind, tmp_path):
    before = Pretrained(str(reference.write_model(tmp_path / "in", kind)))
    config = with_settings(load_config("gpt2"), before.settings() | {"model.context": 16})
    params = before.params(2)
    assert {x.dtype.name for x in jax.tree.leaves(params)} == {"bfloat16"}
    export.write_model(tmp_path, config, params, before.tokenizer(), before.extras())

    after = Pretrained(str(tmp_path))
    assert after.settings() == before.settings()
    assert after.extras().model == {"model_type": kind, "max_position_embeddings": 64}
    assert_same_bits(reference.read_model(tmp_path)[0], reference.read_model(tmp_path / "in")[0])


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "llama"),
        ({"sliding_window": 4}, "mistral"),
        ({"biases": ("key", "query", "value")}, None),
        ({"query_key_norm": True}, "qwen3"),
        ({"query_key_norm": True, "sliding_window": 4}, None),
    ],
)
def test_a_model_from_scratch_is_exported_as_the_kind_that_has_its_options(options, kind):
    ours = flatten(load_config("gpt")) | {f"model.options.{k}": x for k, x in options.items()}
    if kind:
        assert LLAMA.their_settings(ours, {})["model_type"] == kind
    else:
        with pytest.raises(UserError, match=r"model\.options"):
            LLAMA.their_settings(ours, {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map="),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types='sliding_"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "but no factor"),
        ({"rope_scaling": reference.YARN | {"mscale": 0.7}}, "mscale=0.7"),
        ({"num_key_value_heads": 3}, "no multiple"),
        ({"hidden_size": None}, "hidden_size=None"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name_before_any_weights(
    settings, message, tmp_path
):
    settings = {"model_type": "llama", **reference.SIZES, **settings}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=message):
        Pretrained(str(tmp_path)).settings()


def test_every_shard_counts_in_the_hash_and_a_missing_one_is_named(tmp_path):
    before = Pretrained(str(reference.write_model(tmp_path))).digest()
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert Pretrained(str(tmp_path)).digest() != before
    with pytest.raises(UserError, match="has no model-00002-of-00002"):
        Pretrained(str(tmp_path)).settings()


@pytest.mark.parametrize(
    ("window", "context", "expected"), [(12, None, 12), (99, None, 64), (12, 40, 40), (12, 99, 64)]
)
def test_the_context_is_the_window_or_the_users_within_the_models_positions(
    window, context, expected, tiny, tmp_path
):
    folder = str(reference.write_model(tmp_path))
    config = tiny("gpt2", model__pretrained=folder, window__length=window, model__context=context)
    assert LanguageModelling.starting_settings(config).get("model.context", context) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model__body": "llama", "model__key_value_heads": 3}, "multiple of"),
        ({"model__body": "llama", "model__heads": 16}, "need an even"),
        ({"model__key_value_heads": 1}, r"for model\.body=llama"),
    ],
)
def test_sizes_that_cannot_work_are_refused(keys, message, tiny):
    with pytest.raises(UserError, match=message):
        checked_config(tiny("gpt", **keys))


def test_records_that_spell_out_a_chat_are_refused(tiny, tmp_path):
    folder, path = reference.write_model(tmp_path / "model"), tmp_path / "chats.jsonl"
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    path.write_text("".join(f'{{"text": "Who is {n}?</s>Not I."}}\n' for n in range(60)))
    config = tiny("gpt2", model__pretrained=str(folder), data__path=str(path))
    with pytest.raises(UserError, match="holds </s>"):
        LanguageModelling(config, None, None)


def test_smollm2_has_the_log_probabilities_that_transformers_gives():
    if not isinstance(huggingface_hub.try_to_load_from_cache(SMOLLM2, "model.safetensors"), str):
        pytest.skip(f"needs {SMOLLM2}, which `make pretrained` downloads")
    pretrained = Pretrained(SMOLLM2)
    config = with_settings(load_config("gpt2"), pretrained.settings() | {"model.context": 10})
    tokenizer = pretrained.tokenizer()
    (ids,) = tokenizer.encode(["I will not go, my lord."])
    assert (tokenizer.start_id, tokenizer.end_id) == (1, 2)
    assert ids == [57, 523, 441, 685, 28, 957, 21723, 30, 198]
    model, measure = LanguageModel.from_config(config, len(tokenizer)), evaluation.log_probabilities
    (log_p,) = evaluation.measure_lines(model, pretrained.params(30), [np.array(ids)], measure, 1)
    expected = [-8.0846, -5.4644, -3.3275, -4.6059, -4.7017, -4.177, -4.8364, -1.4231, -1.5577]
    np.testing.assert_allclose(log_p, expected, atol=1e-3)  # from transformers 5.27, in float64
