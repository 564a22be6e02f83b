"""TensorFlow Datasets without TensorFlow. TFDS is slow to import, so each function imports it."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from adv_core.data.cache import cached
from adv_core.data.corpora import Corpus, Rows, check_count, data_folder, locate
from adv_core.data.text import normalise
from adv_core.errors import UserError

_TFDS_SPLITS = {"train": "train", "valid": "validation", "test": "test"}
_RECORDS_PER_READ = 4096
_RECORDS_PER_SHARD = 250_000  # TFDS holds a shard in memory while it writes it


def builder_class(corpus: Corpus) -> Any:
    """Returns a corpus's builder, which keeps clear of the two parts of TFDS that need TensorFlow.

    Its files come from `corpora.locate`, not TFDS's downloader. And it writes shard by shard, since
    `GeneratorBasedBuilder` spills a split of over 1 GB to disk through TensorFlow.
    """
    import tensorflow_datasets as tfds

    class Builder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
        name = corpus.name
        VERSION = tfds.core.Version("1.0.0")

        def __init__(self, *, corpora_dir: Path | None = None, **kwargs: Any) -> None:
            self._corpora_dir = corpora_dir
            super().__init__(**{"file_format": "array_record"} | kwargs)

        def _info(self) -> tfds.core.DatasetInfo:
            features = {field: tfds.features.Text() for field in corpus.fields}
            return tfds.core.DatasetInfo(
                builder=self,
                description=corpus.credit,
                features=tfds.features.FeaturesDict(features),
                disable_shuffling=True,  # a language model reads across records
            )

        def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, Any]:
            files = locate(corpus, self._corpora_dir)
            counts = {split: sum(1 for _ in rows) for split, rows in corpus.read(files).items()}
            copy = f"The copy of {corpus.name} in {min(files.values()).parent}"
            for split, published in corpus.counts.items():
                check_count(copy, counts[split], published, f"{split} examples")
            return {
                _TFDS_SPLITS[split]: _shards(rows, corpus.fields, counts[split])
                for split, rows in corpus.read(files).items()
            }

    return Builder


def _shards(rows: Iterable[Any], fields: Sequence[str], count: int) -> list[Callable[[], Any]]:
    """Stretches of one stream of `count` rows, which TFDS writes in turn."""
    records = enumerate(dict(zip(fields, row, strict=True)) for row in rows)
    shards = math.ceil(count / _RECORDS_PER_SHARD)
    return [lambda: itertools.islice(records, _RECORDS_PER_SHARD)] * shards


def prepare(corpus: Corpus, data_dir: Path | None) -> Any:
    """Returns a corpus's dataset in the cache, kept apart for each distinct copy of its files."""
    import tensorflow_datasets as tfds

    builder = functools.partial(builder_class(corpus), corpora_dir=data_dir)

    def build(folder: Path) -> None:
        tfds.disable_progress_bar()
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        with contextlib.redirect_stdout(io.StringIO()):  # that is for results, not TFDS's progress
            builder(data_dir=folder).download_and_prepare(download_config=config)

    files = list(locate(corpus, data_dir).values())
    return builder(data_dir=cached("tfds", files, corpus.name, build))


def open_prepared(name: str, data_dir: Path | None) -> Any:
    """Returns a dataset that the user has prepared, in the data folder or in TFDS's own."""
    from tensorflow_datasets.core import DatasetNotFoundError, FileFormat, read_only_builder

    for folder in (str(data_folder(data_dir)), None):
        with contextlib.suppress(DatasetNotFoundError):
            builder = read_only_builder.builder_from_files(name, data_dir=folder)
            if builder.info.file_format == FileFormat.ARRAY_RECORD:
                return builder
    raise UserError(
        f"The TFDS dataset {name} is not prepared as array_record. Where TensorFlow is installed, "
        f"run:\n  tfds build {name} --file_format=array_record --data_dir={data_folder(data_dir)}"
    )


def read_splits(builder: Any, fields: Sequence[str], keys: str) -> Rows:
    """Returns these fields as text, for each of our splits that is there. `keys` choose others."""
    missing = [field for field in fields if field not in builder.info.features]
    if missing:
        raise UserError(
            f"The TFDS dataset {builder.name} has no field {missing[0]!r}. Choose among "
            f"{', '.join(builder.info.features.keys())} with {keys}."
        )
    if "train" not in builder.info.splits:
        raise UserError(f"The TFDS dataset {builder.name} has no train split.")
    return {
        ours: _rows(builder, theirs, fields)
        for ours, theirs in _TFDS_SPLITS.items()
        if theirs in builder.info.splits
    }


def _rows(builder: Any, split: str, fields: Sequence[str]) -> Iterator[tuple[str, ...]]:
    source, features = builder.as_data_source(split=split), builder.info.features
    numbers = range(len(source))
    for start in numbers[::_RECORDS_PER_READ]:
        for record in source.__getitems__(numbers[start : start + _RECORDS_PER_READ]):
            yield tuple(normalise(_as_text(record[field], features[field])) for field in fields)


def _as_text(value: Any, feature: Any) -> str:
    if hasattr(feature, "int2str"):  # a class label, which is -1 for none
        return feature.int2str(int(value)) if value >= 0 else ""
    return value.decode() if isinstance(value, bytes) else str(value)
