"""Writers of every format that the reader takes, each by the library that users write it with."""

import bz2
import csv
import gzip
import io
import json
import lzma
from xml.sax.saxutils import escape

from adv_core.config import shared_config
from adv_core.data.text import zstd

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
COMPRESSORS[".zst"] = zstd.compress
TABLES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")


def reading(**keys):
    """The `data` keys that every task has."""
    data = shared_config("").data
    data.update(keys)
    return data


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def encoded(suffix, header, rows):
    records, stream = [dict(zip(header, row, strict=True)) for row in rows], io.BytesIO()
    if suffix in (".csv", ".tsv"):
        return delimited([header, *rows], delimiter="," if suffix == ".csv" else "\t").encode()
    if suffix == ".jsonl":
        return "".join(json.dumps(record) + "\n" for record in records).encode()
    if suffix == ".json":
        return json.dumps(records, indent=1, ensure_ascii=False).encode()
    if suffix == ".tmx":
        variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'
        units = ("".join(variant.format(k, escape(v)) for k, v in r.items()) for r in records)
        return f"<tmx><body>{''.join(f'<tu>{unit}</tu>' for unit in units)}</body></tmx>".encode()
    if suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream, row_group_size=7)
    else:
        import openpyxl

        book = openpyxl.Workbook()
        for row in [header, *rows]:
            book.active.append(row)
        book.save(stream)
    return stream.getvalue()


def write(path, content):
    """Writes text or bytes, compressed if the name says so."""
    path.parent.mkdir(parents=True, exist_ok=True)
    compress = COMPRESSORS.get(path.suffix, bytes)
    path.write_bytes(compress(content if isinstance(content, bytes) else content.encode()))
    return path


def write_tfds(data_dir, name, features, splits):
    """Prepares a dataset as TFDS itself would, from each split's records."""
    import tensorflow_datasets as tfds

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(records) for split, records in splits.items()}

        def _generate_examples(self, records):
            yield from enumerate(records)

    Builder.name = name
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder = Builder(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(download_config=config)
