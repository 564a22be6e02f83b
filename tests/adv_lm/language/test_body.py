import json
import re
import subprocess

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from adv_core import load_config
from adv_core.cli import main
from adv_core.errors import UserError
from adv_lm.language import checks, register_body, registry
from adv_lm.language.body import Body
from adv_lm.language.model import LanguageModel
from tests.adv_lm.language.test_task import first_step
from tests.support import COMMAND, ROOT

EXAMPLE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/bodies.md").read_text("utf-8"), re.S)[0]


@pytest.fixture(autouse=True)
def in_a_folder_with_the_example(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gru.py").write_text(EXAMPLE)


def test_the_page_shows_the_example():
    assert (ROOT / "examples/gru.py").read_text() == EXAMPLE


@pytest.mark.slow
def test_the_example_works_with_every_command(tmp_path, corpus, capsys):
    def advtext(line):
        main([*line.split(), "--config=gru.py:tiny"])
        return capsys.readouterr().out

    def refused(line):
        with pytest.raises(SystemExit):
            advtext(line)
        return capsys.readouterr().err

    keys = f"--config.data.path={corpus} --config.model.options.layers=1"
    keys += " --config.max_eval_batches=1"
    train = f"train --workdir=run {keys}"
    first = json.loads(advtext(f"{train} --config.max_steps=2"))
    resumed = json.loads(advtext(f"{train} --config.max_steps=12"))
    assert resumed["step"] == 12
    assert resumed["test_perplexity"] < first["test_perplexity"]
    assert json.loads(advtext("evaluate --workdir=run"))["perplexity"] == resumed["test_perplexity"]
    assert "dynamic" in json.loads(advtext("evaluate --workdir=run --dynamic"))
    (tmp_path / "lines.txt").write_text("our guide counts\n")
    assert json.loads(advtext("score --workdir=run --input=lines.txt"))["tokens"] == 4
    compare = f"compare --workdir=pairs {keys} --config.max_steps=1"
    assert "validation bits per byte" in advtext(f"{compare} --seeds=1")

    generate = "generate --workdir=run --length=5"
    command = [*COMMAND, *generate.split()]
    fresh = subprocess.run([*command, "--config=gru.py"], capture_output=True, encoding="utf-8")
    assert fresh.stdout == advtext(generate)
    fresh = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert fresh.returncode == 2
    assert re.fullmatch(r"advtext: model.body=gru .* --config=FILE.*\n", fresh.stderr)

    (tmp_path / "gru.py").write_text(EXAMPLE.replace("return x,", "return 2 * x,"))
    assert "has changed" in refused(f"{train} --config.max_steps=13")
    assert re.search("has changed|does not hold", refused(f"{compare} --seeds=2"))
    (tmp_path / "gru.py").write_text(EXAMPLE.replace("return x,", "return nn.Dense(16)(x),"))
    assert "GRU does not fit the weights" in refused(generate)


def test_the_example_traces_a_step_with_padding_a_mixture_and_bfloat16(corpus, use_devices):
    use_devices(2)
    config = load_config("gru.py:tiny")
    config.update(precision="bfloat16", batch_size=8, micro_batch_size=2)
    config.data.path, config.window.variable, config.model.experts = str(corpus), True, 2
    step, state, batch = first_step(config)
    new_state, _ = jax.eval_shape(step, state, batch)
    types = [jax.tree.map(lambda x: (x.shape, x.dtype), one) for one in (state, new_state)]
    assert types[0] == types[1]


def test_the_hash_follows_the_code_that_the_body_uses_and_nothing_else(tmp_path):
    def hashed(source):
        (tmp_path / "gru.py").write_text(source)
        load_config("gru.py")
        return registry.source_hash("gru")

    source = EXAMPLE.replace("return x,", "return scale(x),") + "GAIN = 2\n"
    source += "def scale(x): return GAIN * x\n"
    original = hashed(source)
    assert original == hashed(source.replace('{"layers": 2}', "{}").replace("# set", "# Set"))
    assert original != hashed(source.replace("GAIN = 2", "GAIN = 30"))


def test_an_option_must_be_a_field_of_the_body():
    config = load_config("gru.py")
    config.model.options = {"depth": 2}
    with pytest.raises(UserError, match=r"model\.options\.depth .* which has layers"):
        LanguageModel.from_config(config, 9)


def test_only_a_body_can_be_registered_and_only_under_a_free_name():
    with pytest.raises(ValueError, match="built in"):
        register_body("lstm")
    with pytest.raises(TypeError, match="must subclass"):
        register_body("dense")(nn.Dense)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda x, state: x, "must return a pair"),
        (lambda x, state: (state, x), "must first return outputs"),
        (lambda x, state: (x[..., :3], state), r"embedding_size \(4\), not 3"),
        (lambda x, state: (x, [state]), "a state like the one"),
        (lambda x, state: (x[:, ::-1], state), "depend on later tokens"),
        (lambda x, state: (x, x[:, -1]), "depends on padding"),
    ],
)
def test_a_mistaken_body_is_refused(read, message):
    class Mistaken(Body):
        def initial_state(self, rows):
            return jnp.zeros((rows, self.embedding_size))

        def __call__(self, x, state, length, noise):
            return read(x, state)

    with pytest.raises(UserError, match=message):
        checks.check_causal(LanguageModel(Mistaken, 9, 4, ()))
