"""Our side of a command, as its Python call."""

from adv_core import load_run
from benchmarks.cases import Outcome, Request, Round
from benchmarks.commands.text import read_lines

_OUTPUTS = {
    "translate": lambda lines: lines,
    "generate": lambda lines: [line["text"] for line in lines],
    "score": lambda lines: [line["log_prob"] for line in lines],
    "evaluate": lambda metrics: [-metrics["loss"] * metrics["tokens"]],
    # scikit-learn's vectors are not ours, so only the sizes can agree.
    "embed": lambda vectors: list(vectors.shape),
    "search": lambda lines: [len(lines), max(len(line["hits"]) for line in lines)],
    "cluster": lambda clusters: [len(clusters)],
}


def start(request: Request, name: str = "") -> Round:
    """`name` is a command to run in place of the request's."""
    name = name or request.name
    method = getattr(load_run(request.workdir), name)
    return lambda: Outcome(_OUTPUTS[name](method(texts=read_lines(request), **request.flags)))
