import jax
import numpy as np
import pytest

from adv_core import UserError, load_run
from adv_lm.language.sampling import Sampler

P = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), P),
        (Sampler(temperature=0.5), P**2),
        (Sampler(temperature=0, banned=(1,)), [0, 0, 0, 1, 0]),
        (Sampler(top_k=2), [0, 0.4, 0, 0.3, 0]),
        (Sampler(top_k=99), P),
        (Sampler(top_k=2, banned=(1,)), [0, 0, 0, 0.3, 0.15]),
        (Sampler(top_p=0.75), [0, 0.4, 0, 0.3, 0.15]),
        (Sampler(top_p=1e-9), [0, 1, 0, 0, 0]),
        (Sampler(temperature=0.5, top_p=0.75), [0, 0.16, 0, 0.09, 0]),
        (Sampler(top_k=3, top_p=0.75), [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_truncated_probabilities_say(sampler, weights):
    gumbel = np.random.default_rng(0).gumbel(size=(4000, 5))
    drawn = jax.jit(jax.vmap(sampler.draw, (None, 0)))(np.log(P), gumbel)
    shares, expected = np.bincount(drawn, minlength=5) / 4000, np.array(weights) / np.sum(weights)
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.025)


def test_a_model_that_expects_unknown_words_never_samples_one(trained):
    run = load_run(trained.workdir)
    bias = np.array(run.output_bias)
    bias[run.vocabulary.unknown_id] += 30
    run.params = run.params | {"output_bias": bias}
    assert run.score("<unk> <unk>")[0]["log_prob"] > run.score("the tide")[0]["log_prob"] + 20
    assert "<unk>" not in run.generate(length=60)
    assert run.generate(top_k=1) == run.generate(top_p=1e-6) == run.generate(temperature=0)


@pytest.mark.parametrize("flag", [{"top_k": 0}, {"top_p": 0}, {"top_p": 90}, {"top_p": np.nan}])
def test_a_truncation_that_makes_no_sense_is_refused(trained, flag):
    with pytest.raises(UserError, match=f"{next(iter(flag))} must be"):
        trained.generate(**flag)
