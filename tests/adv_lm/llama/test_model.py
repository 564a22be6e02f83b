import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adv_core.noise import Noise
from adv_core.plan import with_settings
from adv_core.state import Batch, ModelState
from adv_lm import language
from adv_lm.adversary import Adversary
from adv_lm.hub.llama import LLAMA
from adv_lm.hub.source import Pretrained
from adv_lm.language import evaluation
from adv_lm.language.body import Dropout
from adv_lm.language.data.text import Stream
from adv_lm.language.model import LanguageModel
from adv_lm.language.objective import TrainingLoss
from adv_lm.language.sampling import Sampler, sample
from tests.adv_lm.llama import reference
from tests.adv_lm.reference import cross_entropy

WORDS = reference.SIZES["vocab_size"]
TEXT = np.random.default_rng(1).integers(3, WORDS, size=30)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    @functools.cache
    def load(kind, **changes):
        folder = reference.write_model(tmp_path_factory.mktemp(kind), kind)
        pretrained = Pretrained(str(folder))
        config = with_settings(language.default_config(), pretrained.settings() | changes)
        params = jax.tree.map(np.float32, pretrained.params(2))
        return LanguageModel.from_config(config, WORDS), params, reference.read_model(folder)

    return load


@pytest.mark.parametrize("kind", reference.MODELS)
def test_each_kind_of_model_and_of_rotary_scaling_matches_float64(kind, example):
    model, params, theirs = example(kind)
    (log_p,) = evaluation.measure_lines(model, params, [TEXT], evaluation.log_probabilities, 1)
    np.testing.assert_allclose(log_p, reference.log_probabilities(*theirs, [1, *TEXT]), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "dtype", "rematerialise", "tolerance"),
    [("llama", jnp.float32, True, 1e-4), ("qwen3", jnp.bfloat16, False, 0.05)],
)
def test_loss_and_gradients_match_float64(kind, dtype, rematerialise, tolerance, example):
    model, params, (tensors, settings) = example(kind, rematerialise=rematerialise)
    inputs, targets = TEXT[None, :-1], TEXT[None, 1:]
    rows = {"inputs": inputs, "targets": targets, "weights": np.ones(inputs.shape, "f")}
    batch = Batch(rows, {"length": inputs.size, "reset": False}, row_ids=np.arange(1))
    loss = TrainingLoss(model.clone(dtype=dtype), Adversary(margin=0.3))
    value, gradient = jax.jit(
        jax.value_and_grad(lambda p: loss(p, ModelState(()), batch, jax.random.key(0))[0])
    )(params)

    def formula(tensors):
        hidden, bias = reference.hidden(tensors, settings, inputs[0]), np.eye(WORDS)[targets[0]]
        return cross_entropy(hidden, tensors["lm_head.weight"], targets[0], 0, -0.3 * bias).sum()

    assert value == pytest.approx(formula(tensors), rel=tolerance / 10)
    gradient, random = LLAMA.their_tensors(gradient, 2), np.random.default_rng(2)
    for part in ("embed", "lm_head", "norm", "q_proj", "k_proj", "v_proj", "o_proj", "mlp"):
        ours = {name: gradient[name] for name in tensors if part in name}
        steps = {name: np.sign(x) * random.random(x.shape) for name, x in ours.items()}
        moved = {name: x + 1e-30j * steps.get(name, np.zeros(1)) for name, x in tensors.items()}
        slope = sum(np.sum(steps[name] * x) for name, x in ours.items())
        assert slope == pytest.approx(formula(moved).imag * 1e30, rel=tolerance), part


def test_sampling_from_the_cache_sees_what_the_whole_text_does(example):
    model, params, theirs = example("mistral")
    prompts, randoms = [[1, *TEXT[:7].tolist()], [1]], list(map(np.random.default_rng, range(2)))
    samples = sample(model, params, prompts, 20, Sampler(), randoms)
    for seed, (tokens, drawn) in enumerate(zip(prompts, samples, strict=True)):
        for gumbel in np.random.default_rng(seed).gumbel(size=(20, WORDS)):
            tokens.append(np.argmax(reference.next_token(*theirs, tokens)[-1] + gumbel))
        assert drawn == tokens[-20:]


def test_records_in_one_window_are_each_read_alone_and_after_the_start_token(example):
    model, params, theirs = example("mistral")
    records = [[*TEXT[:8], 2], [5, 2], [6, 7, 2]]
    text = Stream(np.concatenate(records), np.arange(WORDS, dtype=np.int32), start_id=1)
    alone = [reference.log_probabilities(*theirs, [1, *record]) for record in records]
    score = evaluation.evaluate(model.clone(record_start=1, record_end=2), params, text, 1, None)
    assert score.loss == pytest.approx(-np.concatenate(alone).mean(), rel=1e-5)


def test_each_layer_has_its_own_dropout_mask(example):
    model, params, _ = example("llama")
    params = jax.tree.map(np.zeros_like, params) | {"norm": {"scale": np.ones(16, "f")}}
    params["layer_stack"]["down"]["bias"] += 1  # so the output counts the layers that kept a value
    noise = Noise(jax.random.key(0), jnp.arange(1))
    read = jax.jit(model.clone(dropout=Dropout(hidden=0.5)).read)
    outputs = np.asarray(read(params, TEXT[None], (), noise=noise).last_layer[0])
    assert set(np.round(outputs / outputs.max(axis=1, keepdims=True), 3).flat) == {0, 0.5, 1}
