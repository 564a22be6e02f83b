"""What a key's one declaration says."""

import pytest

from adv_core import UserError, load_config
from adv_core.config import POSITIVE, Key, Keys, check_values, find_task, override


def test_a_key_whose_default_is_none_has_a_type_and_may_stay_none():
    keys = Keys({"a.limit": Key(None, POSITIVE, int), "a.size": Key(2, POSITIVE)})
    config = keys.defaults("any")
    check_values(config, keys.rules())
    override(config, "a.limit", "0")
    with pytest.raises(UserError, match=r"a\.limit must be above 0, or None, not 0\."):
        check_values(config, keys.rules())
    config = keys.defaults("any")
    config.a.size = None
    with pytest.raises(UserError, match=r"a\.size must be above 0, not None\."):
        check_values(config, keys.rules())


@pytest.mark.parametrize("key", ["model.pretrained.path", "model.layers.x", "seed.a.b", "a.b.c"])
def test_nothing_lies_below_a_plain_key(key):
    with pytest.raises(UserError, match=f"There is no config key {key}"):
        override(load_config("lm"), key, "1")


def test_a_section_of_any_keys_is_inherited_whole():
    keys = find_task("lstm").keys
    assert keys.is_inherited("model.options.cells")
    assert not keys.is_inherited("data.subwords_more")


@pytest.mark.parametrize(
    ("name", "limit", "change"),
    [
        ("ptb_awd", "epochs", {"optimizer.schedule": "linear"}),
        ("ptb_awd", "epochs", {"sampled_softmax.share": 0.5}),
        ("news20_adm", "steps", {"optimizer.schedule": "linear"}),
    ],
)
def test_a_limit_is_fixed_once_a_schedule_depends_on_it(name, limit, change):
    config = load_config(name)
    keys = find_task(config.task).keys
    assert limit in keys.resuming(config, "free")
    config.update_from_flattened_dict(change)
    assert limit not in keys.resuming(config, "free")


def test_a_key_that_is_left_to_the_task_keeps_its_type():
    config = load_config("lm")
    assert config.epochs is None
    override(config, "epochs", "5")
    assert config.epochs == 5
