import gzip
import shutil

import pytest
import tensorflow_datasets as tfds

from adv_core import UserError
from adv_core.data import tfds as tfds_data
from adv_lm import nmt
from adv_lm.nmt.data.corpora import CORPORA, in_words, sample_pairs
from adv_lm.nmt.data.sources import PairLoader, has_plain_spaces
from tests.adv_core.data.formats import write_tfds
from tests.adv_lm.nmt.conftest import SPLITS, TABLE, contents, load, table, write_folder


def test_missing_splits_are_held_out_and_no_pair_is_lost_or_shared(tmp_path):
    found = contents(load(table(tmp_path, TABLE)))
    assert len(found["valid"]) == len(found["test"]) == len(TABLE) // 20
    assert sorted(pair for pairs in found.values() for pair in pairs) == sorted(SPLITS["train"])


def test_the_samples_sentences_all_differ_and_are_spelled_right():
    assert len({german for german, _ in sample_pairs()}) == 20_000
    assert in_words(1) == ("eins", "one")
    assert in_words(17_000) == ("siebzehntausend", "seventeen thousand")
    assert in_words(900_031) == (
        "neunhunderttausendeinunddreißig",
        "nine hundred thousand and thirty-one",
    )


# Small copies of the named corpora, in the layout of their real archives.


@pytest.fixture
def any_size(monkeypatch):
    for corpus in CORPORA.values():
        for split in list(corpus.counts):
            monkeypatch.delitem(corpus.counts, split)


def archive(data_dir, name, files):
    """`files` maps a path, with {} for the language, to pairs of lines."""
    root = data_dir.parent / name
    for path, pairs in files.items():
        for side, language in enumerate(["de", "en"]):
            file = root / path.format(language, ["src", "ref"][side])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes("".join(f"{pair[side]}\n" for pair in pairs).encode())
    shutil.move(shutil.make_archive(root, "gztar", root), data_dir / f"{name}.tgz")
    return root


def segments(pairs):
    inside = [tuple(f'<seg id="{n}"> {text} </seg>' for text in p) for n, p in enumerate(pairs)]
    return [('<doc docid="A & B">',) * 2, *inside, ("</doc>",) * 2]


@pytest.fixture
def data_dir(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.parametrize("name", ["multi30k", "multi30k_raw"])
def test_multi30k_is_built_from_its_files(name, data_dir, any_size):
    stems = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
    splits = {stems[split]: pairs[:9] for split, pairs in SPLITS.items()}
    if name == "multi30k":
        write_folder(data_dir / "multi30k", splits, "{split}.lc.norm.tok.{language}")
    else:
        for file in list(
            write_folder(data_dir / "multi30k", splits, "{split}.{language}.gz").iterdir()
        ):
            file.write_bytes(gzip.compress(file.read_bytes()))
    assert contents(load(name=name, data_dir=data_dir)) == {s: p[:9] for s, p in SPLITS.items()}


def test_a_copy_with_other_counts_is_refused(data_dir):
    splits = dict.fromkeys(["train", "val", "test_2016_flickr"], SPLITS["test"][:3])
    write_folder(data_dir, splits, "{split}.lc.norm.tok.{language}")
    with pytest.raises(UserError, match="has 3 train examples, not 29,000"):
        load(name="multi30k", data_dir=data_dir)


def test_iwslt14_is_cleaned_and_split_in_the_standard_way(data_dir, any_size):
    kept = [("Ein Titel", "A title"), ("Worum es geht.", "What it is about.")]
    kept += [(f"Satz {n}, bitte.", f"Sentence {n}, please.") for n in range(48)]
    lines = [(f"<{tag}>7</{tag}>",) * 2 for tag in ("url", "keywords", "talkid")]
    for tag, pair in zip(["title", "description"], kept, strict=False):
        lines.append(tuple(f"<{tag}>{text}</{tag}>" for text in pair))
    lines += [("Ja, ja.", "Yes yes"), ("", "Empty"), ("a " * 176, "b " * 176), *kept[2:]]
    sets = ["TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012"]
    tests = {
        f"de-en/IWSLT14.{s}.de-en.{{}}.xml": segments([(s, "far too many words")]) for s in sets
    }
    archive(data_dir, "de-en", {"de-en/train.tags.de-en.{}": lines, **tests})
    assert contents(load(name="iwslt14", data_dir=data_dir)) == {
        "train": kept[:22] + kept[23:45] + kept[46:],
        "valid": [kept[22], kept[45]],
        "test": [(name, "far too many words") for name in sets],
    }


@pytest.mark.parametrize(("shard", "lengths"), [(3, [3, 3]), (4, [4, 2]), (7, [6])])
def test_wmt14_is_built_in_shards_from_its_four_archives_or_their_contents(
    shard, lengths, data_dir, any_size, empty_cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(tfds_data, "_RECORDS_PER_SHARD", shard)
    # As for the real corpus, which is past the size where TFDS's shuffler turns to TensorFlow.
    monkeypatch.setattr("tensorflow_datasets.core.shuffle.MAX_MEM_BUFFER_SIZE", 0)
    train, valid, test = (pairs[:6] for pairs in SPLITS.values())
    broken = [(f"{german}\r\u2028", english) for german, english in train[2:4]]
    archives = {
        "training-parallel-europarl-v7": {"training/europarl-v7.de-en.{}": train[:2]},
        "training-parallel-commoncrawl": {"commoncrawl.de-en.{}": broken},
        "training-parallel-nc-v9": {"training/news-commentary-v9.de-en.{}": train[4:]},
        "dev": {"dev/newstest2013.{}": valid, "dev/newstest2014-deen-{1}.{0}.sgm": segments(test)},
    }
    for name, files in archives.items():
        shutil.copytree(
            archive(data_dir, name, files), tmp_path / "open" / "wmt14", dirs_exist_ok=True
        )
    for folder in (data_dir, tmp_path / "open"):
        found = contents(load(name="wmt14", data_dir=folder))
        assert found == {"train": train, "valid": valid, "test": test}
        builder = tfds_data.prepare(CORPORA["wmt14"], folder)
        assert builder.info.splits["train"].shard_lengths == lengths


def test_a_tfds_translation_dataset_is_read_by_language(data_dir):
    records = {
        name: [{"fr": f"le {split}\nété", "en": f"the {split}"}]
        for split, name in zip(SPLITS, ["train", "validation", "test"], strict=True)
    }
    write_tfds(data_dir, "phrases", tfds.features.Translation(languages=["fr", "en"]), records)
    found = contents(load(name="tfds:phrases", data_dir=data_dir, source="fr"))
    assert found == {split: [(f"le {split} été", f"the {split}")] for split in SPLITS}
    with pytest.raises(UserError, match=r"no field 'de'.*data\.source"):
        load(name="tfds:phrases", data_dir=data_dir)


@pytest.mark.parametrize("space", ["\xa0", "\u202f", "\u2009", "\u3000"])
def test_only_targets_keep_typographic_spaces_unless_they_are_plain(space, tmp_path):
    typed = [(f"Wer{space}? ", f"{space}Qui \u2028va{space}?")]
    folder = write_folder(tmp_path, dict.fromkeys(SPLITS, typed))
    assert list(load(folder).read("test")) == [("Wer ?", f"Qui va{space}?")]
    assert list(load(folder, spaces="plain").read("test")) == [("Wer ?", "Qui va ?")]


def test_a_named_corpus_has_plain_spaces():
    data = nmt.default_config().data
    data.name = "multi30k_raw"
    assert has_plain_spaces(data)
    data.path = "pairs.tsv"
    assert not has_plain_spaces(data)


def test_examples_are_a_splits_pairs(numbers):
    data = nmt.default_config().data
    data.path = str(numbers)
    expected = [{"source": german, "target": english} for german, english in SPLITS["valid"]]
    assert list(PairLoader(data).examples(None, "valid")) == expected
