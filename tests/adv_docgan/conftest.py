import csv
import random

import pytest

from adv_core import train

TOPICS = {
    "weather": ["drizzle", "frost", "gale", "thunder", "haze", "sleet", "forecast", "cirrus"],
    "chess": ["gambit", "bishop", "castling", "endgame", "pawn", "stalemate", "rook", "défense"],
    "bees": ["hive", "nectar", "drone", "swarm", "pollen", "honeycomb", "apiary", "queen"],
}
FILLER = ["yesterday", "large", "notice", "village", "letter", "quiet"]


def labelled_texts(count):
    chooser, labels = random.Random(0), list(TOPICS)
    return [
        (label, f"{' '.join(chooser.choices(TOPICS[label], k=6))}, and; {chooser.choice(FILLER)}.")
        for label in (labels[number % 3] for number in range(count))
    ]


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("documents") / "posts.csv"
    return write_csv(path, [("label", "text"), *labelled_texts(150)])


@pytest.fixture(scope="session")
def tiny_documents(tiny, table):
    """`tiny` for the document configs, on the made-up table with its own words."""
    usual = {
        "data.path": str(table),
        "data.vocabulary": "",
        "data.fold_unicode": True,
        "figures": False,
    }
    return lambda name="adm", **changes: tiny(name, **usual | changes)


@pytest.fixture(scope="session")
def documents_run(tiny_documents, tmp_path_factory):
    return train(tiny_documents(figures=True), tmp_path_factory.mktemp("adm"))
