"""Rewrites the tables of docs/results.md and docs/performance.md from docs/results.

python -m experiments.tables
"""

import json
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from adv_core.comparison import paired_difference
from adv_core.display import number
from adv_docgan.published import PRECISION
from benchmarks import table
from experiments.adversary_trials import ARMS, TRIALS
from experiments.run import RESULTS, recorded, recorded_curves, recorded_pairs

PAGES = [RESULTS.with_name(name) for name in ("results.md", "performance.md")]

_FRACTIONS = ("0.0001", "0.0002", "0.0005", "0.002", "0.01", "0.05", "0.2")
_FEW_FRACTIONS = ("0.0002", "0.01", "0.2")
_CONFIRMED = {
    "test perplexity": "test_perplexity",
    "validation perplexity": "valid_perplexity",
    "… of the 100 most frequent words": "valid_perplexity_by_frequency.top_100",
    "… of the next 900": "valid_perplexity_by_frequency.next_900",
    "… of the rest": "valid_perplexity_by_frequency.rest",
    "‖h‖": "diversity.mean_context_norm",
    "‖w‖": "diversity.mean_norm",
    "mean cosine": "diversity.mean_cosine",
    "median distance to the nearest word": "diversity.raw.nearest_distance.median",
    "… normalised": "diversity.normalised.nearest_distance.median",
    "effective rank": "diversity.raw.effective_rank",
    "words that dominate at ε = 0.1": "diversity.dominating_words.0.1",
}


def refreshed(page: str) -> str:
    """The page, with the table under each `<!-- table: NAME -->` made anew."""
    softmax = (_trials, _transfer, _confirmation, _multi30k)
    documents = (_paper, _best, _search, _negatives, _encoders)
    made = {make.__name__[1:]: make() for make in (*softmax, *documents)}
    made |= table.tables(json.loads((RESULTS / "benchmark.json").read_bytes()))
    pattern = r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda match: match[1] + made[match[2]], page)


def _trials() -> str:
    lines = {line["arm"]: line for line in recorded("adversary_search")}
    shifts = {"‖h‖": "mean_context_norm", "‖w‖": "mean_norm", "rank": "raw.effective_rank"}
    rows = []
    for trial in TRIALS:
        runs = {arm: lines.get(trial.name(arm)) for arm in trial.arms}
        cells = [f"{run['valid_perplexity']:.1f}" if run else "not run" for run in runs.values()]
        cells += [""] * (len(ARMS) - len(runs))
        pair = [run for arm in ("noise", "both") if (run := runs.get(arm))]
        for key in shifts.values():
            values = (f"{run[f'diversity.{key}']:.4g}" for run in pair)
            cells.append(" → ".join(values) if len(pair) == 2 else "")
        rows.append([*trial, *cells])
    return table.markdown(["setting", "radius", *ARMS, *shifts], rows)


def _transfer() -> str:
    figures = {
        "validation perplexity, by seed": "valid_perplexity",
        "with dynamic evaluation": "valid_dynamic_perplexity",
    }
    rows = []
    for runs in _arms("transfer").values():
        cells = (", ".join(f"{r[key]:.1f}" for r in runs if key in r) for key in figures.values())
        rows.append([f"`{runs[0]['config']}`", f"`{runs[0]['changes']}`", *cells])
    return table.markdown(["config", "with", *figures], rows)


def _confirmation() -> str:
    pairs = recorded_pairs("confirmation", "noise", "both")
    rows = []
    for name, key in _CONFIRMED.items() if pairs else ():
        noise, both = ([line[key] for line in arm] for arm in zip(*pairs, strict=True))
        paired = paired_difference(both, noise)
        means = statistics.mean(noise), statistics.mean(both), paired["difference"]
        interval = " to ".join(map(number, paired["interval"] or ()))
        rows.append([name, str(len(pairs)), *map(number, means), interval])
    header = ["figure", "seeds", "noise", "both", "difference", "95% interval"]
    return table.markdown(header, rows or [["not run", *[""] * 5]])


def _multi30k() -> str:
    figures = {"validation loss": "valid_loss", "validation BLEU": "valid_bleu"}
    figures |= {"test2016 BLEU": "test_bleu", "test2016 chrF": "test_chrf"}
    rows = (
        [f"`{line['config']}`", *(f"{line[key]:#.4g}" for key in figures.values())]
        for line in recorded("translation")
    )
    return table.markdown(["config", *figures], rows)


def _paper() -> str:
    rows = []
    for model, published in PRECISION.items():
        for arm in ("docnade_tree", "docnade") if model == "docnade" else (model,):
            rows.append([f"`news20_{arm}`", *_curve("documents", arm, "test", _FRACTIONS)])
        rows.append(["published", "", *published.split()])
    return _table("fraction", _FRACTIONS, rows)


def _best() -> str:
    sources = {
        "`news20_best`": ("best", "test"),
        "DocNADE, same input": ("docnade_as_best", "test"),
        "LSA, same input": ("best", "lsa"),
        "TF-IDF, same input": ("best", "tfidf"),
        "LSA, Glover's input": ("adm", "lsa"),
        "TF-IDF, Glover's input": ("adm", "tfidf"),
    }
    rows = ([name, *_curve("documents", *source, _FRACTIONS)] for name, source in sources.items())
    return _table("fraction", _FRACTIONS, rows)


def _search() -> str:
    rows = [["none", *_curve("documents", "best", "valid")]]
    rows.append(["generator, margin 100", *_curve("documents", "best_generator", "valid")])
    for study in ("document_search", "encoders"):
        arms = [arm for arm in _arms(study) if study != "encoders" or arm.startswith("best")]
        rows += [[arm.removeprefix("best, "), *_curve(study, arm, "valid")] for arm in arms]
    return _table("change", _FEW_FRACTIONS, rows)


def _negatives() -> str:
    arms = {
        "best, generator": "best_generator",
        "best, none": "best",
        "best, shuffled": "best_shuffled",
        "best, random": "best_random",
        "binary, generator": "adm",
        "binary, none": "dae",
        "binary, shuffled": "binary_shuffled",
        "binary, random": "binary_random",
    }
    rows = ([name, *_curve("documents", arm, "test")] for name, arm in arms.items())
    return _table("model and negatives", _FEW_FRACTIONS, rows)


def _encoders() -> str:
    arms = [arm for arm in _arms("encoders") if not arm.startswith("best")]
    rows = [[arm, *_curve("encoders", arm, "valid")] for arm in arms]
    rows.append(["dae, trained on term weights", *_curve("documents", "dae_weighted", "valid")])
    return _table("encoder", _FEW_FRACTIONS, rows)


def _arms(study: str) -> dict[str, list[dict[str, Any]]]:
    """The lines of each arm that has run."""
    arms: dict[str, list[dict[str, Any]]] = {}
    for line in recorded(study):
        arms.setdefault(line["arm"], []).append(line)
    return arms


def _curve(study: str, arm: str, kind: str, fractions: Sequence[str] = _FEW_FRACTIONS) -> list[str]:
    """The number of seeds, and then a cell for each fraction."""
    curves = recorded_curves(study, arm, kind)
    if not curves:
        return ["not run", *[""] * len(fractions)]
    return [str(len(curves)), *(_mean_and_spread([c[f] for c in curves]) for f in fractions)]


def _mean_and_spread(values: Sequence[float]) -> str:
    spread = [statistics.stdev(values)] if len(values) > 1 else []
    return " ± ".join(f"{x:.3f}".removeprefix("0") for x in (statistics.mean(values), *spread))


def _table(corner: str, fractions: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return table.markdown([corner, "seeds", *fractions], rows)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
