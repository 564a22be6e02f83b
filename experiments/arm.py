"""What a study is made of."""

from typing import NamedTuple


class Arm(NamedTuple):
    """A config, what is changed in it, and how many seeds it runs with."""

    config: str
    changes: str = ""  # KEY=VALUE, separated by spaces; the last for a key holds
    seeds: int = 3
    first_seed: int = 0
    baselines: bool = False  # whether TF-IDF and LSA are scored on its words
    rivals: bool = False  # whether to record precision at 1 and 10 and, for `adm`, its rivals'
    diversity: bool = False  # whether to record `compare`'s metrics and the embedding's curves
    bzip2: bool = False  # whether to record the bits that bzip2 adds for the held-out text
    blind: bool = False  # whether the test results stay out of the record
    log: bool = False  # whether to record the lines of metrics.jsonl
    against: str = ""  # an earlier arm, whose seed 0 the paired bootstrap sets against this one's
