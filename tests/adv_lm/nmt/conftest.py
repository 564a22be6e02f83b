import pytest

from adv_core import load_config, train
from adv_lm import nmt
from adv_lm.nmt.data.corpora import in_words
from adv_lm.nmt.data.sources import load_pairs

SPLITS = {
    "train": [in_words(n) for n in range(1, 1000) if n % 25 > 1],
    "valid": [in_words(n) for n in range(25, 1000, 25)],
    "test": [in_words(n) for n in range(26, 1000, 25)],
}
TABLE = [f"{german}\t{english}" for german, english in SPLITS["train"]]


def load(path="", data_dir=None, **keys):
    data = nmt.default_config().data
    data.update(path=str(path), **keys)
    return load_pairs(data, data_dir)


def contents(pairs):
    return {split: list(pairs.read(split)) for split in ("train", "valid", "test")}


def table(tmp_path, lines, name="pairs.tsv"):
    (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return tmp_path / name


def write_folder(folder, splits=SPLITS, name="{split}.{language}", end="\n", encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    for split, pairs in splits.items():
        for side, language in enumerate(["de", "en"]):
            path = folder / name.format(split=split, language=language)
            path.write_bytes("".join(pair[side] + end for pair in pairs).encode(encoding))
    return folder


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("numbers"))


@pytest.fixture(scope="session")
def tiny(numbers):
    """Makes a translator's `:tiny` config on the numbers; `a__b=1` sets the key a.b."""

    def make(name="nmt", **changes):
        config = load_config(f"{name}:tiny")
        config.data.update(path=str(numbers), source="de", target="en", subwords=360)
        config.update_from_flattened_dict({k.replace("__", "."): v for k, v in changes.items()})
        return config

    return make


@pytest.fixture(scope="session")
def translator(tiny, tmp_path_factory):
    return train(tiny(), tmp_path_factory.mktemp("translator"))
