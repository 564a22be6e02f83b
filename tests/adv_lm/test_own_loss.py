import copy
import dataclasses
import functools
import json
import pickle
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ml_collections import ConfigDict

from adv_core import UserError, load_config, load_run, train
from adv_core.cli import main
from adv_core.config import find_task, flatten, with_overrides
from adv_core.plan import checked_config
from adv_lm import language, nmt, registry
from adv_lm.language.sampled_softmax import Negatives, SampledTokens
from adv_lm.nmt.task import Translation
from adv_lm.registry import loss_hash, register_loss
from adv_lm.token_loss import OwnLoss, Tokens
from tests.adv_lm import reference
from tests.models import config_of, write_data
from tests.support import ROOT, assert_close, logged

COUNTS = np.array([0, 900, 40, 7, 1, 1, 3])
IDEA = """
from adv_core import load_config
from adv_lm.registry import register_loss

@register_loss("idea")
def idea(tokens, size=1.0):
    margin = size / (1 + tokens.counts[tokens.targets]) ** 0.25
    return tokens.cross_entropy(margin=margin), {"at": tokens.step, "seen": tokens.counts.sum()}

def get_config(variant=""):
    config = load_config("lm:tiny")
    config.loss.name, config.loss.options = "idea", {"size": 2.0}
    return config
"""


@pytest.fixture(autouse=True)
def known_losses(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    register_loss("plain")(lambda tokens, size=1.0: tokens.cross_entropy())


def own(function):
    return OwnLoss("mine", functools.partial(function), COUNTS)


def example(experts):
    random, shape = np.random.default_rng(0), (2, 3, experts) if experts > 1 else (2, 3)
    shapes = {"hidden": (*shape, 4), "embedding": (7, 4), "bias": (7,)}
    shapes |= {"prior_logits": shape} if experts > 1 else {}
    arrays = {name: np.float32(random.normal(size=size)) for name, size in shapes.items()}
    return arrays, np.array([[1, 2, 3], [4, 6, 0]]), np.float32([[1, 1, 1], [1, 1, 0]])


@pytest.mark.parametrize(
    ("experts", "smoothing", "sampled"),
    [(1, 0.1, False), (3, 0, False), (1, 0, True)],
)
def test_a_loss_by_frequency_matches_the_formula_and_padding_adds_nothing(
    experts, smoothing, sampled
):
    arrays, targets, weights = example(experts)

    def by_frequency(tokens):
        counts = tokens.counts[tokens.targets]  # the padding's id has none
        losses = tokens.cross_entropy(epsilon=0.5 / counts, margin=2 / counts**0.25) / counts**0.1
        return losses, {"count": counts, "when": tokens.step}

    def total(arrays):
        fields = {**arrays, "targets": targets, "weights": weights, "step": 5}
        tokens = Tokens(**fields, label_smoothing=smoothing)
        if sampled:  # the whole vocabulary, so the estimate is exact
            tokens = SampledTokens(**fields, negatives=Negatives(np.arange(7), np.zeros(7)))
        return own(by_frequency)(tokens)

    def formula(arrays):
        real, embedding = targets[weights > 0], arrays["embedding"]
        hidden, counts = arrays["hidden"][weights > 0], COUNTS[real]
        bias = arrays["bias"] - (2 / counts**0.25)[:, None] * np.eye(7)[real]
        if experts == 1:
            losses = reference.cross_entropy(hidden, embedding, real, 0.5 / counts, bias, smoothing)
        else:
            rest = embedding, real, 0.5 / counts[:, None], bias[:, None]
            losses = reference.mos_cross_entropy(hidden, arrays["prior_logits"][weights > 0], *rest)
        return (losses / counts**0.1).sum()

    (value, metrics), gradient = jax.jit(jax.value_and_grad(total, has_aux=True))(arrays)
    assert_close(value, formula(reference.float64(arrays)))
    assert_close(gradient, reference.gradient(formula, arrays))
    assert metrics == {"count": 900 + 40 + 7 + 1 + 3, "when": 5 * 5}


def test_a_loss_may_multiply_in_any_form_in_the_type_that_it_is_given():
    """A CPU fails to run this matmul in bfloat16."""
    hidden, embedding = np.ones((1, 80, 64), np.float32), np.ones((64, 64), np.float32)
    fields = {"bias": None, "targets": np.ones((1, 80), int), "weights": np.ones((1, 80))}

    def by_column(tokens):
        operands = tokens.hidden[0].astype(tokens.dtype), tokens.embedding.astype(tokens.dtype)
        columns = jnp.matmul(*operands, preferred_element_type=jnp.float32).T
        return (columns**2).sum(axis=0, keepdims=True)

    def total(hidden, embedding):
        tokens = Tokens(hidden=hidden, embedding=embedding, softmax_dtype=jnp.bfloat16, **fields)
        return own(by_column)(tokens)[0]

    assert jax.jit(total)(hidden, embedding) == 80 * 64**3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t.cross_entropy().mean(), r"each token.*\(2, 5\). It returned \(\)"),
        (lambda t: t.cross_entropy()[..., None], r"It returned \(2, 5, 1\)"),
        (lambda t: None, "It returned NoneType"),
        (lambda t: t.targets, "a float for each token"),
        (lambda t: (t.cross_entropy(), t.bias), "must be a dict"),
        (lambda t: (t.cross_entropy(), {"bias": t.bias}), r"metric bias .* not \(7,\)"),
        (lambda t: (t.cross_entropy(), {"loss": 1.0}), "cannot log 'loss'"),
        (lambda t: t.logits, r"test_own_loss.py, line \d+\): AttributeError"),
        (lambda t: t.cross_entropy(margin=t.counts), "margin must broadcast"),
        (lambda t: t.cross_entropy(margin=1 if t.step > 9 else 0), r"line \d+\): TracerBool"),
    ],
)
def test_a_loss_that_cannot_work_gets_one_line(function, message):
    with pytest.raises(UserError, match=message) as refusal:
        own(function).check((2, 5), width=4)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "lm",
            {"loss.name": "plane"},
            r"not among the known losses \(adversarial, cross_entropy, plain\)",
        ),
        ("lm", {"adversary.alpha": 0.005, "loss.name": "plain"}, "alpha=0.005 would have no eff"),
        ("gpt", {"loss.name": "plain", "adversary.margin": 0.05}, "margin=0.05 would have no eff"),
        ("nmt", {"loss.name": "plain", "loss.options": {"sise": 1}}, r"size=1.0\).*'sise'"),
        ("multi30k_tiny", {"loss.name": "plain"}, "r_drop=.* cannot be used with loss.name=plain"),
    ],
)
def test_a_config_that_cannot_use_its_loss_is_refused(name, changes, message):
    config = load_config(name)
    for key, value in changes.items():
        section, _, last = key.partition(".")
        config[section][last] = value
    with pytest.raises(UserError, match=message):
        checked_config(config)


@pytest.mark.parametrize("make", [language.default_config, nmt.default_config, "wt2_mos", "gpt"])
def test_a_default_radius_gives_way_to_a_loss_also_in_a_copy(make):
    original = load_config(make) if isinstance(make, str) else make()
    before = flatten(original)
    for config in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        config = checked_config(with_overrides(config, {"loss.name": "plain"}))
        assert config.adversary.alpha == config.adversary.margin == 0
        assert config.adversary.input_noise == before["adversary.input_noise"]
        assert find_task(config.task).adversary_switch(config) == "loss.name=cross_entropy,plain"
    assert flatten(original) == before


def test_an_option_that_the_config_does_not_list_can_be_given_as_a_flag():
    flags = {"loss.name": "plain", "loss.options.size": "0.5"}
    assert checked_config(with_overrides(load_config("lm"), flags)).loss.options.size == 0.5
    with pytest.raises(UserError, match="unexpected keyword argument 'sise'"):
        checked_config(with_overrides(load_config("lm"), flags | {"loss.options.sise": "a"}))


def test_the_default_radius_comes_back_with_the_adversarial_loss_and_yields_to_the_input():
    config = with_overrides(load_config("lm"), {"loss.name": "plain"})
    assert with_overrides(config, {"loss.name": "adversarial"}).adversary.alpha == 0.005
    assert with_overrides(config, {"loss.name": "cross_entropy"}).adversary.alpha == 0
    on_input = {"adversary.input_epsilon": "1"}
    assert with_overrides(load_config("lm"), on_input).adversary.alpha == 0
    both = with_overrides(load_config("lm"), {"adversary.alpha": "0.01"} | on_input)
    assert both.adversary.alpha == 0.01


@pytest.mark.parametrize(
    "make",
    [
        lambda x: optax.linear_schedule(x, 0.0, 100),
        lambda x: [1, {"a": x}],
        lambda x: functools.partial(max, x),
        lambda x: ConfigDict({"a": x}),
        lambda x: jax.jit(lambda y: x * y),
        lambda x: type("Settings", (), {"size": x}),
        lambda x: Weighting(x).weigh,
    ],
)
def test_the_hash_sees_into_whatever_holds_a_value(make):
    def hashed(held):
        register_loss("idea")(lambda tokens: (tokens, held))
        return loss_hash("idea")

    assert hashed(make(0.1)) == hashed(make(0.1)) != hashed(make(50.0))


@dataclasses.dataclass
class Weighting:
    size: float

    def weigh(self, losses):
        return self.size * losses


def test_a_radius_that_a_config_file_sets_beside_its_loss_is_refused():
    config = language.default_config()
    config.adversary.alpha, config.loss.name = 0.01, "plain"
    with pytest.raises(UserError, match="would have no effect"):
        checked_config(language.with_variant(config, ""))
    assert checked_config(language.with_variant(config, "baseline")).loss.name == "adversarial"


def test_the_hash_follows_all_that_the_loss_uses_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = IDEA.replace("0.25", "POWER * helpers.scale(1)") + "import helpers\nPOWER = 0.25\n"

    def hashed(source, helpers="GAIN = 2\ndef scale(x): return GAIN * x"):
        (tmp_path / "helpers.py").write_text(helpers)
        (tmp_path / "idea.py").write_text(source)
        monkeypatch.delitem(sys.modules, "helpers", raising=False)
        load_config(tmp_path / "idea.py")
        return loss_hash("idea")

    original = hashed(source)
    assert original == hashed(source.replace("lm:tiny", "nmt") + "# a comment\ntargets = 3\n")
    assert original != hashed(source.replace("size=1.0", "size=1.5"))
    assert original != hashed(source.replace("POWER = 0.25", "POWER = 0.5"))
    assert original != hashed(source, "GAIN = 3\ndef scale(x): return GAIN * x")
    assert original != hashed(source, "GAIN = 2\ndef scale(x): return GAIN / x")


def test_the_hash_sees_a_closure_and_code_that_has_no_file():
    def closed_over(value):
        register_loss("idea")(lambda tokens: value * tokens.cross_entropy())
        return loss_hash("idea")

    def typed(code):
        register_loss("idea")(eval(f"lambda tokens: {code}"))
        return loss_hash("idea")

    assert closed_over(1.0) == closed_over(1.0) != closed_over(2.0)
    assert closed_over(jnp.arange(2000)) != closed_over(jnp.arange(2000).at[1000].set(0))
    assert typed("tokens.f(2)") == typed("tokens.f( 2 )") != typed("tokens.f(3)")


def test_the_tutorial_goes_from_the_example_to_a_tuned_verdict(
    corpus, tmp_path, monkeypatch, capsys
):
    page, example = ROOT / "docs" / "losses.md", ROOT / "examples" / "rare_words.py"
    assert example.read_text() in page.read_text("utf-8")
    (command,) = re.findall(r"^advtext (compare .*)", page.read_text("utf-8"), re.M)
    command = command.replace("rare_words.py", f"{example}:tiny").replace("my.txt", str(corpus))
    # Without the second key, so that there are fewer programs to compile.
    flags = [flag for flag in command.split() if "dropout" not in flag]
    monkeypatch.chdir(tmp_path)
    main([*flags, "--seeds=2", "--config.epochs=1", "--config.data.max_train_tokens=1000"])
    assert "95% interval" in capsys.readouterr().out.splitlines()[0]
    record = json.loads((tmp_path / "runs" / "idea" / "comparison.json").read_bytes())
    trials = record["search"]["trials"]
    assert len({trial["score"] for trial in trials.values()}) == 3
    best = min(trials, key=lambda name: trials[name]["score"])
    assert list(record["arms"]) == ["loss.name=cross_entropy", best]
    assert record["seeds"] == [1, 2]


def test_a_translators_counts_are_those_of_the_targets_that_it_trains_on(tmp_path):
    data = write_data("nmt", tmp_path)
    config = config_of("nmt", data, **{"adversary.alpha": 0, "loss.name": "plain"})
    config.data.max_length = 12
    task = Translation(checked_config(config), None, None)
    assert "pairs left out" in task.summary
    rows = [task.batches.batch_at(step).rows for step in range(task.batches.steps_per_epoch)]
    tokens = np.concatenate([one["target"].tokens[one["target"].weights] for one in rows])
    np.testing.assert_array_equal(
        task.token_loss.counts, np.bincount(tokens, minlength=len(task.tokenizer))
    )


def test_a_run_logs_its_metrics_refuses_an_edit_and_opens_without_the_file(corpus, tmp_path):
    def configured(source):
        (tmp_path / "idea.py").write_text(source)
        config = load_config(tmp_path / "idea.py")
        config.data.update(path=str(corpus), tokenizer="words", max_train_tokens=1000)
        config.max_steps = 3
        return config

    run = train(configured(IDEA), tmp_path / "run")
    lines = logged(run.workdir)
    assert [(line["at"], line["seen"]) for line in lines[:3]] == [(0, 1000), (1, 1000), (2, 1000)]
    with pytest.raises(UserError, match=r"code of loss\.name=idea has changed"):
        train(configured(IDEA.replace("0.25", "0.5")), run.workdir)
    registry._registered.clear()
    assert load_run(run.workdir).results == run.results
    assert load_run(run.workdir).model == run.model
    main(["config", f"--workdir={run.workdir}"])
    with pytest.raises(UserError, match="Give the file that registers it"):
        train(run.config, run.workdir)
