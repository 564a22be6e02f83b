"""The commands on a trained document model. Each is a method of `DocumentRun`."""

from adv_core.cli.commands import DISTRIBUTED, INPUT, OUTPUT, READING_KEYS, SPLIT, Command, Flag

TITLES = {"documents": "a document model"}

_COLUMNS = ("data.text_column", "data.label_column", "data.id_column", "data.vector_column")
_INPUT_KEYS = (*READING_KEYS, "data.layout", *_COLUMNS)
_TOP = Flag("top", "how many to list (default: 10)", int)
_WORDS = Flag("top", "how many words to give each (default: 10)", int)
_TABLE = Flag("output", "a .csv or .xlsx file to write a row for each document to")

COMMANDS = (
    Command(
        "evaluate",
        "print a document model's retrieval precision as JSON",
        "--workdir=runs/adm --split=valid",
        [
            SPLIT,
            INPUT,
            Flag("baselines", "also score TF-IDF and LSA on a document model's terms", bool),
            DISTRIBUTED,
        ],
        _INPUT_KEYS,
    ),
    Command(
        "embed",
        "write each document's vector, and its id or source",
        "--workdir=runs/adm --input=posts.csv --output=posts.npy",
        [INPUT.as_required(), OUTPUT],
        _INPUT_KEYS,
    ),
    Command(
        "search",
        "print the documents nearest to a text, or to each query in a file",
        '--workdir=runs/adm --query="close the socket"',
        [Flag("query", "the text to search with, unless --input has the queries"), INPUT, _TOP],
        _INPUT_KEYS,
    ),
    Command(
        "topics",
        "print each topic's words, share and typical documents, or an input's topics",
        "--workdir=runs/adm",
        [INPUT, _WORDS],
        _INPUT_KEYS,
    ),
    Command(
        "cluster",
        "print each cluster's words, typical documents and members",
        "--workdir=runs/adm --count=20 --output=clusters.xlsx",
        [Flag("count", "how many clusters (default: the best fit)", int), INPUT, _WORDS, _TABLE],
        _INPUT_KEYS,
    ),
    Command(
        "duplicates",
        "print the groups of near-copies among the run's documents, or in an input",
        "--workdir=runs/adm",
        [Flag("threshold", "the least similarity (default: 0.75)", float), INPUT, _TABLE],
        _INPUT_KEYS,
    ),
)
