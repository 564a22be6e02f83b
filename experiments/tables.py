"""Rewrites the tables of the manual from docs/results.

python -m experiments.tables
"""

import json
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from adv_core.analysis.verdict import paired_difference
from adv_core.display import number
from adv_docgan.report import PRECISION
from benchmarks import table
from experiments.arms import COLLECTIONS
from experiments.run import RESULTS, recorded, recorded_curves, recorded_pairs
from experiments.search import SETTINGS, arm_name

_NAMES = ("adversary.md", "results.md", "performance.md", "pods.md")
PAGES = [RESULTS.with_name(name) for name in _NAMES]

_FRACTIONS = ("0.0002", "0.01", "0.2")
_PAPER_FRACTIONS = ("0.0001", "0.0002", "0.0005", "0.002", "0.01", "0.05", "0.2")
# Two thirds of the nominal rates: an H100's memory, NVLink, and 8 × 400 Gb/s between hosts.
_MEMORY_BYTES_PER_SECOND, _LINK_BYTES_PER_SECOND = 2.2e12, {8: 300e9, 32: 270e9}
_CONFIRMATIONS = {
    ("penalty", "both"): "Shakespeare: α = 0.005 added to `lm`'s penalty",
    ("penalty", "margin"): "Shakespeare: a margin of 0.15 in place of the penalty",
    ("neither", "margin"): "Shakespeare: that margin, against no penalty",
}
# By GitHub repository: the first epoch's training loss, and each epoch's validation perplexity.
_PUBLIC_LOGS: dict[str, dict[str, tuple[Sequence[float], Sequence[float]]]] = {
    "ptb_awd": {
        "soyoung97/awd-lstm-gru": ((7.10, 6.35, 6.03), (326.98, 216.01, 173.88)),
        "idiap/drill": ((), (338.50, 224.26, 181.96)),
    },
    "ptb_mos": {
        "yfreedomliTHU/mos-pytorch1.1": ((7.01, 6.48, 6.16, 6.00, 5.84), (270.23,)),
        "idiap/drill": ((), (280.33,)),
    },
}
_DIVERSITY_METRICS = {
    "test perplexity": "test_perplexity",
    "validation perplexity": "valid_perplexity",
    "‖h‖": "diversity.mean_context_norm",
    "mean cosine": "diversity.mean_cosine",
    "median nearest distance, normalised": "diversity.normalised.nearest_distance.median",
    "effective rank": "diversity.raw.effective_rank",
}


def refreshed(page: str) -> str:
    """The page, with the table under each `<!-- table: NAME -->` rebuilt from the recorded runs."""
    made = {
        "books": _books(),
        "adversary": _adversary(),
        "diversity": _diversity(),
        "published": _published(),
        "multi30k": _multi30k(),
        "paper": _paper(),
        "collections": _collections(),
        "coherence": _coherence(),
        "best": _best(),
        "h100": _h100(),
        "scaling": _scaling(),
        "negatives": _negatives(),
    }
    made |= table.tables(json.loads((RESULTS / "benchmark.json").read_bytes()))
    pattern = r"(<!-- table: (\w+) -->\n\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda match: match[1] + made[match[2]], page)


def _books() -> str:
    def row(line: dict[str, Any]) -> list[str]:
        text = re.findall(r"texts/(\w+)", line["changes"])[0].title()
        bits, bzip2 = line["test_bits_per_byte"], line["test_bzip2"]
        scores = (f"{x:.3f}" for x in (line["valid_bits_per_byte"], bits, bzip2))
        minutes = f"{line['seconds'] / 60:.0f}"
        config = f"`{line['config']}`" + ", no adversary" * line["arm"].endswith("_plain")
        return [text, config, minutes, *scores, f"{1 - bits / bzip2:.1%}"]

    header = ["text", "config", "minutes", "validation", "test", "bzip2", "saving"]
    return table.markdown(header, map(row, recorded("books")))


def _adversary() -> str:
    lines = {line["arm"]: line for line in recorded("search")}
    rows = []
    for name, setting in SETTINGS.items():
        metric, best = ("BLEU", max) if setting.config == "nmt" else ("perplexity", min)
        sides = setting.plain, setting.adversarial
        plain, adversarial = (
            best(lines[arm_name(name, trial)][f"valid_{metric.lower()}"] for trial in side)
            for side in sides
        )
        change = f"{adversarial / plain - 1:+.1%}" if best is min else f"{adversarial - plain:+.2f}"
        runs = " + ".join(str(len(side)) for side in sides)
        scores = f"{plain:.2f}", f"{adversarial:.2f}"
        rows.append([setting.title, runs, f"validation {metric}", *scores, change])
    for arms, title in _CONFIRMATIONS.items():
        without, with_it = _columns(recorded_pairs("confirmation", *arms), "test_perplexity")
        paired, mean = paired_difference(with_it, without), statistics.mean(without)
        low, high = (f"{x / mean:+.2%}" for x in paired["interval"])
        change = f"**{paired['difference'] / mean:+.1%}** ({low} to {high})"
        scores = f"{mean:.2f}", f"{statistics.mean(with_it):.2f}"
        rows.append([title, f"{len(without)} + {len(with_it)}", "test perplexity", *scores, change])
    return table.markdown(["setting", "runs", "metric", "without", "with", "change"], rows)


def _diversity() -> str:
    pairs = recorded_pairs("diversity", "noise", "both")
    rows = []
    for name, key in _DIVERSITY_METRICS.items():
        noise, both = _columns(pairs, key)
        paired = paired_difference(both, noise)
        means = statistics.mean(noise), statistics.mean(both), paired["difference"]
        interval = " to ".join(map(number, paired["interval"] or ()))
        rows.append([name, *map(number, means), interval])
    header = ["metric", "without", "with", "difference", "95% interval"]
    return table.markdown(header, rows)


def _columns(pairs: Sequence[tuple[dict[str, Any], ...]], key: str) -> list[list[float]]:
    """Each arm's values of one metric, in the order of their seeds."""
    return [[line[key] for line in arm] for arm in zip(*pairs, strict=True)]


def _published() -> str:
    def row(name: str, losses: Iterable[float], perplexities: Iterable[float]) -> list[str]:
        cells = (f"{x:.2f}" for x in losses), (f"{x:.1f}" for x in perplexities)
        return [name, *map(", ".join, cells)]

    def own_row(line: dict[str, Any]) -> list[str]:
        checks = [x for x in line["log"] if "valid_perplexity" in x]
        losses = [x["cross_entropy"] for x in line["log"] if x["step"] < checks[0]["step"]]
        name = f"**`{line['config']}`**, seed {line['seed']}"
        return row(name, losses, (x["valid_perplexity"] for x in checks))

    rows, lines = [], sorted(recorded("published"), key=lambda line: line["seed"])
    for config, logs in _PUBLIC_LOGS.items():
        rows += [own_row(line) for line in lines if line["config"] == f"{config}:baseline"]
        rows += [row(name, *log) for name, log in logs.items()]
    header = ["run", "training loss in epoch 1, by 200 steps", "validation perplexity, by epoch"]
    return table.markdown(header, rows)


def _multi30k() -> str:
    metrics = {
        "validation loss": "valid_loss",
        "validation BLEU": "valid_bleu",
        "test2016 BLEU": "test_bleu",
        "test2016 chrF": "test_chrf",
    }

    recipes = {
        "r_drop": "as shipped",
        "short": "6,000 steps",
        "baseline": "plain",
        "adversary": "plain, α = 0.005",
    }

    def row(seed: object, lines: Sequence[dict[str, Any]]) -> list[str]:
        means = (statistics.mean(line[key] for line in lines) for key in metrics.values())
        return [recipes[lines[0]["arm"]], str(seed), *(f"{mean:#.4g}" for mean in means)]

    runs = recorded("translation")
    rows = []
    for arm in recipes:
        lines = [line for line in runs if line["arm"] == arm]
        rows += [row(line["seed"], [line]) for line in lines]
        if len(lines) > 1:
            rows.append(row("**mean**", lines))
    return table.markdown(["recipe", "seed", *metrics], rows)


def _paper() -> str:
    arms_of_model = {"docnade": ("docnade_tree", "docnade")}
    rows = []
    for model, values in PRECISION.items():
        for arm in arms_of_model.get(model, (model,)):
            rows.append([f"`news20_{arm}`", *_precision_cells(arm, "test")])
        published = dict(zip(_PAPER_FRACTIONS, values.split(), strict=True))
        rows.append(["published", "", *(published[fraction] for fraction in _FRACTIONS)])
    return _precision_table("config", rows)


def _collections() -> str:
    def cell(arm: str, kind: str) -> str:
        lines = [line["nearest"] for line in recorded("collections") if line["arm"] == arm]
        pairs = [line[kind] for line in lines if kind in line]
        return " / ".join(map(_mean_and_deviation, zip(*pairs, strict=True)))

    rows = []
    for name in COLLECTIONS:
        rivals = (cell(name, kind) for kind in ("tfidf", "lsa", "pretrained"))
        rows.append([name, cell(name, "ours"), cell(f"{name}_autoencoder", "ours"), *rivals])
    header = ["collection", "`adm`", "`adm:autoencoder`", "TF-IDF", "LSA", "all-MiniLM-L6-v2"]
    return table.markdown(header, rows)


def _coherence() -> str:
    (found,) = (line["coherence"] for line in recorded("collections") if "coherence" in line)
    names = {"ours": "`adm`", "nmf": "NMF", "lda": "LDA"}
    rows = (
        [name, *(_mean_and_deviation([statistics.mean(found[key][:count])]) for count in (50, 20))]
        for key, name in names.items()
    )
    return table.markdown(["model", "all 50 topics", "the 20 largest"], rows)


def _best() -> str:
    sources = {
        "`news20_best`": ("best", "test", "collections"),
        "`adm`": ("news20", "test", "collections"),
        "`news20_best:autoencoder`": ("weighted", "test", "documents"),
        "LSA, `news20_best`'s input": ("best", "lsa", "collections"),
        "TF-IDF, `news20_best`'s input": ("best", "tfidf", "collections"),
        "LSA, Glover's input": ("adm", "lsa", "documents"),
        "TF-IDF, Glover's input": ("adm", "tfidf", "documents"),
    }
    rows = ([name, *_precision_cells(*source)] for name, source in sources.items())
    return _precision_table("model", rows)


def _h100() -> str:
    rows = (
        [
            f"`{line['case']}`",
            f"{line['launches']:,}",
            *_gigabytes(line, "bytes_moved", "temporary_bytes"),
        ]
        for line in recorded("h100")
        if "devices" not in line
    )
    return table.markdown(["case", "launches", "GB moved", "GB temporary"], rows)


def _scaling() -> str:
    def row(line: dict[str, Any]) -> list[str]:
        exchanged, overlapped = line["bytes_exchanged"], line["bytes_overlapped"]
        busy = line["bytes_moved"] / _MEMORY_BYTES_PER_SECOND
        waiting = 2 * (exchanged - overlapped) / _LINK_BYTES_PER_SECOND[line["devices"]]
        hidden = 2 * overlapped / _LINK_BYTES_PER_SECOND[line["devices"]]
        alone = next(x for x in recorded("h100") if x["case"] == line["case"])["bytes_moved"]
        speed_up = alone / _MEMORY_BYTES_PER_SECOND / (max(busy, hidden) + waiting)
        shares = f"{overlapped / exchanged:.0%}", f"{line['padding_rows']:.0%}"
        sizes = _gigabytes(line, "bytes_moved", "bytes_exchanged")
        return [f"`{line['case']}`", str(line["devices"]), *sizes, *shares, f"{speed_up:.1f}×"]

    header = ["config", "devices", "GB moved on each", "GB exchanged", "overlapped", "padding rows"]
    lines = (line for line in recorded("h100") if "devices" in line)
    return table.markdown([*header, "estimated speed"], map(row, lines))


def _gigabytes(line: dict[str, Any], *keys: str) -> list[str]:
    return [f"{line[key] / 1e9:.2f}" for key in keys]


def _negatives() -> str:
    arms = {
        "weighted, generator": "weighted_generator",
        "weighted, none": "weighted",
        "weighted, shuffled": "weighted_shuffled",
        "weighted, random": "weighted_random",
        "binary, generator": "adm",
        "binary, none": "dae",
        "binary, shuffled": "binary_shuffled",
        "binary, random": "binary_random",
    }
    rows = ([name, *_precision_cells(arm, "test")] for name, arm in arms.items())
    return _precision_table("model, negatives", rows)


def _precision_cells(arm: str, kind: str, study: str = "documents") -> list[str]:
    """The number of seeds, and the precision at each fraction. `kind` is a split or a baseline."""
    curves = recorded_curves(study, arm, kind)
    if not curves:
        return ["not run", *("" for _ in _FRACTIONS)]
    return [str(len(curves)), *(_mean_and_deviation([c[f] for c in curves]) for f in _FRACTIONS)]


def _mean_and_deviation(values: Sequence[float]) -> str:
    numbers = [statistics.mean(values)]
    if len(values) > 1:
        numbers.append(statistics.stdev(values))
    return " ± ".join(f"{x:.3f}".removeprefix("0") for x in numbers)


def _precision_table(first_column: str, rows: Iterable[Sequence[str]]) -> str:
    return table.markdown([first_column, "seeds", *_FRACTIONS], rows)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
