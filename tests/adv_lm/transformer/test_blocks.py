import jax
import numpy as np

from adv_lm.transformer.attention import empty_past
from adv_lm.transformer.blocks import Architecture, Block
from tests.support import assert_close


def test_a_decoder_only_block_has_no_cross_attention_and_its_cache_changes_nothing():
    block = Block(Architecture(layers=1, width=4, feed_forward=3, heads=2, pre_norm=True))
    x = np.float32(np.random.default_rng(0).normal(size=(1, 3, 4)))
    causal = np.tril(np.ones((1, 3, 3), bool))
    variables, apply = jax.jit(block.init)(jax.random.key(0), x, causal, None), jax.jit(block.apply)
    assert not any("source" in name for name in variables["params"])

    past, steps = empty_past(rows=1, length=3, width=4, heads=2), []
    for t in range(3):
        y, past = apply(
            variables, x[:, [t]], causal[:, [t]], None, past=past, slots=np.array([[t]])
        )
        steps.append(y)
    assert_close(np.concatenate(steps, axis=1), apply(variables, x, causal, None)[0])
