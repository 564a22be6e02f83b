"""What both sides of the benchmark on chats are given. It imports neither framework."""

import csv
import random
from pathlib import Path

Chat = list[dict[str, str]]

ROUNDS, NEW_TOKENS = 3, 64


def read_chats(path: str, prompt_column: str, response_column: str) -> list[Chat]:
    """A CSV file's chats, in a fixed random order."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    columns = {"user": prompt_column, "assistant": response_column}
    return [[{"role": role, "content": row[x]} for role, x in columns.items()] for row in rows]


def prompts_of(chats: list[Chat]) -> list[Chat]:
    """Sixteen of their prompts."""
    return [chat[:1] for chat in chats[:16]]
