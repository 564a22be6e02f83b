"""Made-up text, and ways to look at what a run left on disk."""

import json
import random
import sys
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np

from adv_core import load_run
from adv_core.ensemble import Ensemble, join

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, str(ROOT / "launch" / "main.py")]
IS_JAX_PINNED = f"\njax=={version('jax')}\n" in (ROOT / "requirements.txt").read_text("utf-8")

_GRAMMAR = [
    ["the keeper", "a señor", "our guide", "every heron"],
    ["counts", "follows", "sketches"],
    ["the tide", "three boats", "a façade", "the ferry"],
    ["at dawn .", "in winter .", "twice ."],
]


def sentences(count, seed=0):
    chooser = random.Random(seed)
    return [" ".join(map(chooser.choice, _GRAMMAR)) for _ in range(count)]


def logged(workdir):
    """The metrics log, less the speeds, which differ from run to run."""
    lines = map(json.loads, (Path(workdir) / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if not k.endswith("per_second")} for line in lines]


def with_twin(run):
    """The run, opened afresh, and one with other weights: members that need no training."""
    first, twin, random = load_run(run.workdir), load_run(run.workdir), np.random.default_rng(0)
    twin.params = jax.tree.map(lambda x: x * np.float32(random.normal(1, 0.2, x.shape)), run.params)
    return [first, twin]


def together(runs):
    """The ensemble of these runs with the weights that they have now. They stay as they are."""
    first = load_run(runs[0].workdir)
    first.params = runs[0].params
    return Ensemble(join([first, *runs[1:]]))


def snapshot(folder):
    """Every path under a folder, with its bytes and time of change."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def assert_same_bits(one, other):
    jax.tree.map(np.testing.assert_array_equal, one, other)


def assert_same_run(workdir, expected):
    run = load_run(workdir)
    assert run.results == expected.results
    assert logged(run.workdir) == logged(expected.workdir)
    last = [r.folder.checkpoints.weights(r.results["step"]) for r in (run, expected)]
    assert_same_bits(*last)
    assert_same_bits(run.params, expected.params)


def assert_close(actual, expected, tolerance=1e-5):
    """Each array agrees to `tolerance` times the largest size in the expected one."""

    def check(a, e):
        atol = tolerance * np.max(np.abs(np.asarray(e, np.float64)), initial=1e-6)
        np.testing.assert_allclose(np.asarray(a, np.float64), e, rtol=0, atol=atol, equal_nan=False)

    jax.tree.map(check, actual, expected)
