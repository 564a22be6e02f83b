import pytest

from adv_core import train
from tests.models import config_of, write_data


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """Makes a quick recipe's config. It is checked and saved every 20 steps."""
    data = write_data("adm", tmp_path_factory.mktemp("data"))
    changes = {"adversary.negatives": "none", "checkpoint_every": 20}
    return lambda **more: config_of("adm", data, **changes | more)


@pytest.fixture(scope="session")
def quick_run(quick, tmp_path_factory):
    return train(quick(), tmp_path_factory.mktemp("quick"))
