"""20 Newsgroups (Lang 1995) with Glover's words, and the sample that needs no download."""

import ast
import sysconfig
from collections.abc import Iterator
from pathlib import Path, PurePath

from adv_core.data.corpora import Corpus, Download, Rows, open_archive
from adv_core.data.folders import listing
from adv_docgan.data.collection import Document

_FOLDERS = {split: f"20news-bydate-{split}" for split in ("train", "test")}
GLOVERS_WORDS = Corpus(
    folder="20news-bydate",
    files={"words": "20newsgroups.vocab"},
    downloads=(
        Download(
            "20newsgroups.vocab",
            "https://raw.githubusercontent.com/AYLIEN/adversarial-document-model/master/data/"
            "20newsgroups.vocab",
            "2c238e0c722a22725ed459ac83842e3aceff508947cc87bae773337042e568a8",
        ),
    ),
)
_PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest", "xml")
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_MIN_WORDS = 15


def read_posts(files: dict[str, Path]) -> list[Document]:
    """Every post of the archive or of its two folders, in one order whatever the packing."""
    posts = [
        Document(content.decode("latin-1"), path.parts[-2], "/".join(path.parts[-2:]), split)
        for path, content in _contents(files)
        for split, folder in _FOLDERS.items()
        if path.parts[-3:-2] == (folder,) and path.name.isdigit()
    ]
    return sorted(posts, key=lambda post: post.source)


def _read_splits(files: dict[str, Path]) -> Rows:
    posts = read_posts(files)
    return {
        split: [(post.text, post.label, post.source) for post in posts if post.split == split]
        for split in _FOLDERS
    }


NEWS20 = Corpus(
    name="news20",
    credit="20 Newsgroups (Lang 1995), in Jason Rennie's split by date, with headers.",
    folder="20news-bydate",
    files={"archive": "20news-bydate.tar.gz"},
    unpacked=_FOLDERS,
    downloads=(
        Download(
            "20news-bydate.tar.gz",
            "https://ndownloader.figshare.com/files/5975967",
            "8f1b2514ca22a5ade8fbb9cfa5727df95fa587f4c87b786e15c759fa66d95610",
        ),
    ),
    fields=("text", "label", "source"),
    read=_read_splits,
    counts={"train": 11_314, "test": 7_532},
)


def without_header(post: str) -> str:
    """A post's subject and body.

    >>> without_header("From: a\\nSubject: Re: tides\\nLines: 1\\n\\nAt dawn.")
    'Re: tides\\nAt dawn.'
    """
    header, _, body = post.partition("\n\n")
    lines = header.split("\n")
    subject = [line.removeprefix("Subject: ") for line in lines if line.startswith("Subject: ")]
    return "\n".join([*subject, body])


def _contents(files: dict[str, Path]) -> list[tuple[PurePath, bytes]]:
    if "archive" in files:
        with open_archive(files["archive"]) as members:
            return [(path, content.read()) for path, _, content in members]
    return [(path, path.read_bytes()) for folder in files.values() for path in listing(folder)]


def sample_files() -> list[Path]:
    """The source files that the sample is read from."""
    root = Path(sysconfig.get_path("stdlib"))
    return [path for package in _PACKAGES for path in sorted((root / package).rglob("*.py"))]


def sample_documents() -> Iterator[Document]:
    """Each distinct docstring of some length, labelled with its package."""
    seen = set()
    for path in sample_files():
        relative = path.relative_to(sysconfig.get_path("stdlib"))
        for node in ast.walk(ast.parse(path.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, _DOCUMENTED) else None
            if text and len(text.split()) >= _MIN_WORDS and text not in seen:
                seen.add(text)
                source = f"{relative.as_posix()}:{getattr(node, 'lineno', 1)}"
                yield Document(text, relative.parts[0], source)
