"""The trial of Glover's own details really has them."""

from unittest import mock

import numpy as np
import pytest

from adv_core import load_config, train
from adv_docgan.data import batches
from tests.support import ROOT


@pytest.mark.slow
def test_his_model_has_no_scales_untruncated_weights_and_one_order(table, tmp_path):
    try:
        config = load_config(f"{ROOT}/experiments/glover.py:tiny")
        config.data.update(name="", path=str(table), vocabulary="")
        config.update(max_steps=2, figures=False)
        generator = train(config, tmp_path).params["generator"]
        order = batches.Shuffled(10, seed=0).take(0, 20).tolist()
    finally:
        mock.patch.stopall()
    assert order[:10] == order[10:] != sorted(order[:10])
    assert "shift_0" in generator
    assert "scale_0" not in generator
    kernel = np.asarray(generator["layer_1"]["kernel"])
    assert kernel.std() == pytest.approx((2 / 300) ** 0.5, rel=0.02)
    assert kernel.max() > 3 * kernel.std()  # a truncated normal ends at 2.3
