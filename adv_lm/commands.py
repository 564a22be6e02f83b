"""The commands on a trained language model or translator. Each is a method of its run."""

from adv_core.cli.commands import DISTRIBUTED, INPUT, OUTPUT, READING_KEYS, SPLIT, Command, Flag

TITLES = {"lstm": "a language model", "translation": "a translator"}

_INPUT_KEYS = (
    *READING_KEYS,
    "data.text_column",
    "data.prompt_column",
    "data.response_column",
    "data.columns",
)
_DIVERSITY = Command(
    "diversity",
    "print how far apart the output vectors are, as JSON",
    "--workdir=runs/mine",
    [INPUT],
    _INPUT_KEYS,
)
_BEAM = Flag("beam", "the width of a translator's search; 1 is greedy (default: the config's)", int)
_REFERENCE = Flag(
    "reference", "the translations of --input, unless that is a table of pairs", read_as="reference"
)
_FORMAT = Flag(
    "format",
    "what to write (default: word2vec)",
    choices=("word2vec", "transformers", "peft", "ctranslate2"),
)

LANGUAGE_MODEL = (
    Command(
        "evaluate",
        "print a language model's perplexity and bits per byte as JSON",
        "--workdir=runs/lm --split=valid",
        [
            SPLIT,
            INPUT,
            Flag("dynamic", "adapt a language model to the text while scoring it", bool),
            Flag("tune", "first search --dynamic's settings on validation data", bool),
            Flag("cache", "mix in a neural cache, tuned on validation data", bool),
            Flag("generate", "also score greedy answers, by exact match, BLEU and chrF", bool),
            DISTRIBUTED,
        ],
        _INPUT_KEYS,
        averages=True,
    ),
    Command(
        "score",
        "print each line's or answer's log-probability as JSON",
        "--workdir=runs/lm --input=lines.txt",
        [INPUT.as_required()],
        _INPUT_KEYS,
        line_by_line=True,
        averages=True,
    ),
    Command(
        "generate",
        "sample text, or answer a prompt or a file of them",
        '--workdir=runs/lm --prompt="the value of"',
        [
            Flag("prompt", "the text to continue or, for a run on chats, to answer"),
            INPUT,
            Flag("length", "how many tokens to add (default: 100)", int),
            Flag("temperature", "0 takes the likeliest token (default: 1)", float),
            Flag("top_k", "sample from only so many of the likeliest tokens", int),
            Flag("top_p", "sample from the likeliest tokens that hold this probability", float),
            Flag("seed", "the sample's seed (default: the run's)", int),
        ],
        _INPUT_KEYS,
        line_by_line=True,
    ),
    Command(
        "export",
        "write a Transformer language model for `transformers`, or its adapters for `peft`",
        "--workdir=runs/gpt2 --format=transformers --output=my-gpt2",
        [OUTPUT, _FORMAT],
    ),
    _DIVERSITY,
)

TRANSLATION = (
    Command(
        "evaluate",
        "print a translator's BLEU and chrF as JSON",
        "--workdir=runs/nmt --input=german.txt --reference=english.txt",
        [
            SPLIT,
            INPUT,
            _REFERENCE,
            _BEAM,
            Flag("against", "another translator's folder, to compare with by paired bootstrap"),
            DISTRIBUTED,
        ],
        _INPUT_KEYS,
        averages=True,
    ),
    Command(
        "translate",
        "print one translation for each line",
        "--workdir=runs/nmt --input=german.txt",
        [
            INPUT.as_required(),
            _BEAM,
            Flag("n_best", "print so many translations of each line, as JSON", int),
        ],
        _INPUT_KEYS,
        line_by_line=True,
        averages=True,
    ),
    Command(
        "score",
        "print each sentence pair's log-probability as JSON",
        "--workdir=runs/nmt --input=pairs.tsv",
        [INPUT.as_required(), _REFERENCE],
        _INPUT_KEYS,
        line_by_line=True,
        averages=True,
    ),
    Command(
        "export",
        "write a translator for CTranslate2",
        "--workdir=runs/nmt --format=ctranslate2 --output=my-translator",
        [OUTPUT, _FORMAT],
    ),
    _DIVERSITY,
)
