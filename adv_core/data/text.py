"""Decompressing and decoding the user's files into lines."""

import bz2
import contextlib
import functools
import gzip
import io
import itertools
import lzma
import os
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from adv_core.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SPLITS = ("train", "valid", "test")
MAX_LINE_LENGTH = 200_000_000  # characters; text8 is one line of half that

_MAX_EXPANSION = 200  # unpacked bytes for each packed one; text has 3 to 10
_FREE_BYTES = 2**24  # so much may unpack from anything
_CHUNK = re.compile(r".{1,1000000}\S*", re.DOTALL)
_OPENING = re.compile(r'\s*([^\W_]|["{])')
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Large dumps are often packed with --long=31, a window that the library refuses by default.
    ".zst": functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}


class Span(NamedTuple):
    """Consecutive lines of a file; by default all of them."""

    start: int = 0  # in bytes
    first_line: int = 1
    lines: int | None = None  # None reads to the end


WHOLE = Span()


def is_compressed(path: Path) -> bool:
    """Returns whether a file's name ends as a compressed one's does."""
    return path.suffix.lower() in _DECOMPRESSORS


def unpacked_name(path: Path) -> str:
    """Returns a file's name in lower case, without the ending of its compression."""
    return (path.stem if is_compressed(path) else path.name).lower()


def ending(file: Path) -> str:
    """Returns the ending of a file's name, under any compression."""
    return Path(unpacked_name(file)).suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file or `-` (standard input), and decompresses it if its name says so."""
    name = os.dup(sys.stdin.fileno()) if str(path) == "-" else path.expanduser()
    try:
        with open(name, "rb") as file:  # noqa: PTH123
            if is_compressed(path):
                unpacked = io.BufferedReader(_Unpacked(file, path), 2 * _FREE_BYTES)
                unpacked.peek()  # fills a buffer that is large enough to show a bomb
                yield unpacked
            else:
                yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None


def check_expansion(packed: int, unpacked: int, path: Path) -> None:
    """Refuses a decompression bomb."""
    if unpacked > max(_FREE_BYTES, _MAX_EXPANSION * packed):
        raise UserError(
            f"{path} unpacks to over {_MAX_EXPANSION} times its size, which is the limit. Unpack "
            "it, or save it as CSV."
        )


class _Unpacked(io.RawIOBase):
    """A compressed file's content, refused as soon as it has grown out of proportion."""

    def __init__(self, packed: IO[bytes], path: Path) -> None:
        self._content = _DECOMPRESSORS[path.suffix.lower()](packed)
        self._packed, self._path = packed, path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._content.readinto(buffer)
        if self._packed.seekable():
            check_expansion(self._packed.tell(), self._content.tell(), self._path)
        return count


def normalise(text: str) -> str:
    """Returns the text in NFC, the one Unicode form that all text is brought to."""
    return unicodedata.normalize("NFC", text)


def as_text(cell: object) -> str:
    """Returns a cell of JSON or the like as text. Its escapes can hide NFD or a surrogate."""
    return "" if cell is None else normalise(str(cell).encode(errors="replace").decode())


def read_lines(
    path: str | os.PathLike[str], encoding: str = "utf-8", span: Span = WHOLE
) -> Iterator[str]:
    r"""Yields a file's lines as they arrive, normalised and without their \n or \r\n."""
    try:
        with open_bytes(Path(path)) as stream:
            if span.start:
                stream.seek(span.start)
            file = io.TextIOWrapper(stream, encoding, newline="\n")
            lines = iter(functools.partial(file.readline, MAX_LINE_LENGTH + 1), "")
            for number, line in enumerate(itertools.islice(lines, span.lines), span.first_line):
                _check_line(line, number, path)
                if line != "\ufeff":  # files joined end to end have this mark on later lines too
                    yield normalise(
                        line.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
                    )
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding.upper()} text ({getattr(error, 'reason', error)}). Save it "
            "as UTF-8 text, or name its encoding with data.encoding: cp1252 or utf-16, say."
        ) from None
    except LookupError:
        raise UserError(f"data.encoding: Python has no text encoding {encoding!r}.") from None


def spans_of(path: Path, size: int) -> Iterator[Span]:
    """Cuts a UTF-8 file into spans of about `size` bytes.

    A span begins with a word, a string or an object. What a blank line or a marker means depends on
    the lines before it, so those stay with them.
    """
    start, first_line = 0, 1
    with open_bytes(path) as file:
        while True:
            lines, is_line_start = file.read(size).count(b"\n"), False
            for line in iter(functools.partial(file.readline, 1 << 16), b""):
                if is_line_start and _OPENING.match(line.decode(errors="ignore")):
                    break
                is_line_start = line.endswith(b"\n")
                lines += is_line_start
            else:
                yield Span(start, first_line)
                return
            yield Span(start, first_line, lines)
            start, first_line = file.seek(-len(line), os.SEEK_CUR), first_line + lines


def _check_line(line: str, number: int, path: object) -> None:
    if "\0" in line:  # UTF-16 with no byte-order mark can pass for UTF-8
        raise UnicodeError(f"line {number} holds a NUL character")
    if len(line) > MAX_LINE_LENGTH:
        raise UserError(f"Line {number} of {path} has over {MAX_LINE_LENGTH:,} characters.")
    if number == 1 and not line.endswith("\n") and line.count("\r") > 1:
        raise UserError(f"{path} ends its lines with a lone \\r. Save it with \\n or \\r\\n.")


def join_lines(lines: Iterable[str], limit: int, name: object, cure: str) -> str:
    """Returns lines as one text, which is refused as soon as it passes `limit` characters."""
    text = io.StringIO(newline="\n")
    for line in lines:
        if text.tell() + len(line) > limit:
            raise UserError(f"{name} has over {limit:,} characters, which is the limit. {cure}")
        text.write(f"{line}\n")
    return text.getvalue().removesuffix("\n")


def as_lines(texts: str | Iterable[str]) -> list[str]:
    """Returns texts given in Python, normalised like a file's lines. A lone string is one text."""
    return [normalise(text) for text in ([texts] if isinstance(texts, str) else texts)]


def chunks(text: str) -> Iterator[str]:
    """Yields pieces that cut no word, since a list of all its words is 20 times a text's size."""
    return (piece[0] for piece in _CHUNK.finditer(text))
