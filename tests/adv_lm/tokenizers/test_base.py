import collections

import pytest

from adv_core.errors import UserError
from adv_lm.tokenizers.subwords import Subwords
from adv_lm.tokenizers.words import Words
from tests.support import sentences


@pytest.mark.parametrize("kind", [Words, Subwords])
def test_a_tokenizer_fits_encodes_decodes_saves_and_loads(kind, tmp_path):
    texts = sentences(50)
    with pytest.raises(UserError, match="has lost its"):
        kind.load(tmp_path)
    words = Words.from_counts(collections.Counter(" ".join(texts).split()), vocab_size=320)
    fitted = words if kind is Words else Subwords.fit(texts, 320)
    fitted.save(tmp_path)
    loaded = kind.load(tmp_path)
    assert len(loaded) <= 320
    assert list(loaded) == list(fitted) == (tmp_path / "vocabulary.txt").read_text("utf-8").split()
    assert loaded.encode(texts) == fitted.encode(texts)
    for text, (*ids, last) in zip(texts, loaded.encode(texts), strict=True):
        assert (loaded.decode(ids), last) == (text, loaded.eos_id)
