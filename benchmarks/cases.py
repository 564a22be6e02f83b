"""What is timed, and beside what. It imports neither JAX nor PyTorch."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ml_collections import ConfigDict

OURS = "advtext"
HEAD_TOKENS = 4096


class Side(NamedTuple):
    """One way to do a case's work: `start(job, **options)` of a module in `benchmarks`."""

    module: str
    options: Mapping[str, Any] = {}
    environment: Mapping[str, str] = {}
    is_peer: bool = False  # any other side is only shown beside the ratio
    tolerance: float | None = None  # the most that its outputs may differ from ours
    eager: str = ""  # the side that this one compiles


class Steps(NamedTuple):
    """A case in which PyTorch gets our weights and batches."""

    config: str
    corpus: str  # of `inputs.corpus`; "" for the config's own, or for none
    steps: int  # in one round
    kind: str = "training"  # or "dynamic" or "loss"
    changes: Mapping[str, Any] = {}
    sizes: tuple[int, ...] = ()  # a loss's tokens, width and words
    others: Mapping[str, Side] = {}
    has_peer: bool = True


class Command(NamedTuple):
    """A case of a command on a trained run, timed as a Python call and as a whole process."""

    name: str
    run: str  # of `commands.runs.RUNS`
    input: str  # of `inputs.lines`
    size: int  # in lines, or kilobytes
    flags: Mapping[str, Any] = {}
    others: Mapping[str, Side] = {}
    has_peer: bool = True


class Alone(NamedTuple):
    """A case of a command that has no peer, timed as a whole process."""

    arguments: str  # where {scratch} is a new folder
    run: str = ""  # its --workdir


class Workload(NamedTuple):
    """The job of `Steps`: its weights and data, in NumPy."""

    case: Steps
    config: "ConfigDict"
    params: dict[str, Any]
    batches: list[dict[str, Any]]  # as PyTorch takes them


class Request(NamedTuple):
    """The job of a `Command`."""

    name: str
    flags: Mapping[str, Any]
    input: str  # a file of lines
    workdir: str
    export: str  # a folder with the peers' copies of the model


class Outcome(NamedTuple):
    """What one round did."""

    outputs: list[Any]  # numbers or texts, which the sides must agree on
    work: float = 1.0  # real tokens or documents, where the sides' batches may differ


Case = Steps | Command | Alone
Round = Callable[[], Outcome]

# How far outputs may differ: in float32, and in bfloat16.
_NUMBERS = 1e-4, 0.02
_NOISY_LOSSES = 0.1, 0.1  # each side draws its own masks, and a translator has its own batches
_TEXTS = 0.2, 0.5  # two beam searches stop by different rules, and a near tie changes all after it

_BEAM, _GREEDY = {"beam": 5}, {"temperature": 0.0}
_DISTILGPT2 = {"model.pretrained": "distilbert/distilgpt2"}
_FLOAT32 = {"float32": Side("ours", {"changes": {"precision": "float32"}}, tolerance=_NUMBERS[1])}
_PLAIN = {"no adversary": Side("ours", {"changes": {"adversary.alpha": 0.0}})}
_EVALUATE = {"`evaluate`": Side("commands.ours", {"name": "evaluate"}, tolerance=_NUMBERS[0])}

CASES: dict[str, Case] = {
    "translate_1": Command("translate", "tiny", "sentences", 1, _BEAM),
    "translate_500": Command("translate", "tiny", "sentences", 500, _BEAM),
    "translate_base_1": Command("translate", "base", "sentences", 1, _BEAM),
    "translate_base_64": Command("translate", "base", "sentences", 64, _BEAM),
    "generate_1": Command("generate", "gpt", "openings", 1, _GREEDY | {"length": 100}),
    "generate_32": Command("generate", "gpt", "openings", 32, _GREEDY | {"length": 100}),
    "generate_llama_1": Command("generate", "llama", "questions", 1, _GREEDY | {"length": 32}),
    "generate_llama_16": Command("generate", "llama", "questions", 16, _GREEDY | {"length": 32}),
    "score_1": Command("score", "gpt", "paragraphs", 1),
    "score_200": Command("score", "gpt", "paragraphs", 200),
    "score_line_50kb": Command("score", "gpt", "kilobytes", 50, others=_EVALUATE),
    "score_line_500kb": Command("score", "gpt", "kilobytes", 500, {}, _EVALUATE, has_peer=False),
    "evaluate_200": Command("evaluate", "gpt", "paragraphs", 200),
    "embed_1": Command("embed", "adm", "paragraphs", 1),
    "embed_2000": Command("embed", "adm", "paragraphs", 2000),
    "search_1": Command("search", "adm", "openings", 1),
    "search_1000": Command("search", "adm", "openings", 1000),
    "cluster_2000": Command("cluster", "adm", "paragraphs", 2000, {"count": 20}),
    "train_gpt2": Steps("gpt2", "paragraphs", 1, changes=_DISTILGPT2, others=_FLOAT32),
    "train_llama": Steps("llama", "paragraphs", 1, others=_FLOAT32),
    "train_iwslt14_base": Steps("iwslt14_base", "pairs", 1, others=_FLOAT32),
    "train_wt2_mos": Steps("wt2_mos", "wikitext2", 1, others=_FLOAT32),
    "train_multi30k_tiny": Steps("multi30k_tiny", "pairs", 3),
    "train_gpt": Steps("gpt", "paragraphs", 6),
    "train_adm": Steps("adm", "paragraphs", 50),
    "train_ptb_small": Steps("ptb_small", "ptb", 8),
    "train_ptb_awd": Steps("ptb_awd", "ptb", 1, others=_PLAIN),
    "train_news20_adm": Steps("news20_adm", "", 100),
    "loss": Steps("wt2_awd", "", 1, "loss", sizes=(HEAD_TOKENS, 400, 33_278)),
    "dynamic_evaluation": Steps("ptb_awd", "ptb", 20, "dynamic"),
    "config": Alone("config --config=lm"),
    "data": Alone("data --config=lm"),
    "export": Alone("export --format=ctranslate2 --output={scratch}/model", "tiny"),
    "report": Alone("report", "gpt"),
    "diversity": Alone("diversity", "gpt"),
    "topics": Alone("topics", "adm"),
    "duplicates": Alone("duplicates", "adm"),
    "train": Alone("train --config=lm:tiny --workdir={scratch}/run"),
}


def step_sides(case: Steps, has_bfloat16: bool, compiles: bool, is_tiny: bool) -> dict[str, Side]:
    """Returns each side by its name, with ours first."""
    sides = {OURS: Side("ours")}
    if not case.has_peer:
        return {**sides, **case.others}
    if is_tiny:
        tolerances = _NUMBERS
    elif case.kind == "training":
        tolerances = _NOISY_LOSSES
    else:
        tolerances = _NUMBERS[1], _NUMBERS[1]  # we may be in bfloat16 too
    peers = _pytorch("PyTorch", "pytorch.side", has_bfloat16 and case.kind != "dynamic", tolerances)
    sides |= peers
    for name, side in peers.items() if compiles else ():
        options = {**side.options, "compiles": True}
        sides[f"{name}, compiled"] = side._replace(options=options, eager=name)
    return {**sides, **case.others}  # last, when the slow peers have left their memory


def command_sides(case: Command, has_bfloat16: bool) -> dict[str, Side]:
    """Returns each side by its name, with ours first."""
    sides = {OURS: Side("commands.ours"), **case.others}
    if not case.has_peer:
        return sides
    if case.run == "adm":
        return sides | {"scikit-learn": Side("commands.scikit", is_peer=True, tolerance=0)}
    tolerances = _TEXTS if case.name in ("translate", "generate") else _NUMBERS
    sides |= _ctranslate2(case, tolerances[0])
    if case.name != "translate" and (case.size > 1 or case.run == "llama"):
        sides |= _pytorch("transformers", "pytorch.pretrained", has_bfloat16, tolerances)
    return sides


def _pytorch(
    name: str, module: str, has_bfloat16: bool, tolerances: tuple[float, float]
) -> dict[str, Side]:
    full = Side(module, is_peer=True, tolerance=tolerances[0])
    half = Side(module, {"is_half": True}, is_peer=True, tolerance=tolerances[1])
    return {f"{name}, bfloat16": half, name: full} if has_bfloat16 else {name: full}


def _ctranslate2(case: Command, tolerance: float) -> dict[str, Side]:
    """With a batch for each core, and with all cores on one. int8 is another model."""
    side, cores = Side("commands.ctranslate", is_peer=True, tolerance=tolerance), os.cpu_count()
    apart, shared = {"intra_threads": 1, "inter_threads": cores}, {"intra_threads": cores}
    int8 = (apart if case.size > 1 else shared) | {"compute_type": "int8"}
    return {
        "CTranslate2": side._replace(options=apart),
        "CTranslate2, shared cores": side._replace(options=shared),
        "int8": Side(side.module, int8),
    }
