"""The table of named parallel corpora."""

import re

import pytest

from adv_lm.nmt.data.corpora import CORPORA


@pytest.mark.parametrize("name", CORPORA)
def test_every_download_has_a_checksum(name):
    for download in CORPORA[name].downloads:
        assert re.fullmatch("[0-9a-f]{64}", str(download.sha256))
