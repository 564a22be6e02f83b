"""The commands on a trained document model. Each is a method of `DocumentRun`."""

from adv_core.cli.commands import DISTRIBUTED, INPUT, OUTPUT, READING_KEYS, SPLIT, Command, Flag

TITLES = {"documents": "a document model"}

_COLUMNS = ("data.text_column", "data.label_column", "data.id_column")
_INPUT_KEYS = (*READING_KEYS, "data.layout", *_COLUMNS)
_TOP = Flag("top", "how many to list (default: 10)", int)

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
        "print the documents nearest to a text",
        '--workdir=runs/adm --query="close the socket"',
        [Flag("query", "the text to search with", required=True), _TOP],
    ),
    Command(
        "topics",
        "print each topic's words, share and typical documents",
        "--workdir=runs/adm",
        [_TOP],
    ),
)
