"""A run folder of each model in each format version, which every later release must open.

`python -m tests.stored_runs` adds the current version's. It never changes one that exists.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
STORED_STEPS = 2
FIRST_VERSIONS = {"lm": 1, "nmt": 1, "adm": 1, "gpt": 2}


def outputs(run):
    """What a run makes of a fixed text."""
    if run.config.task == "lstm":
        return [line["log_prob"] for line in run.score(["the keeper counts the tide", "twice ."])]
    if run.config.task == "translation":
        return run.hidden(["zwölf"], reference=["twelve"]).tolist()
    return [*run.embed("hive nectar gale")[0].tolist(), run.search("hive", top=1)[0]["cosine"]]
