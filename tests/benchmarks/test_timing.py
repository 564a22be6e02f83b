"""The benchmark's loop and its table. No speed is tested."""

from benchmarks import table
from benchmarks.cases import OURS, Side
from benchmarks.timing import take_turns


def process(module, **fields):
    return Side("commands.process", {"arguments": [module]}, **fields)


def timed(*seconds, work=1.0, is_peer=True, **more):
    return {"seconds": seconds, "work": work, "is_peer": is_peer, "first_seconds": 1.0, **more}


def test_a_side_that_fails_is_recorded_and_not_compiled_and_the_others_go_on():
    sides = {
        OURS: process("this"),
        "broken": process("no_such_module", is_peer=True),
        "broken, compiled": process("this", is_peer=True, eager="broken"),
        "sound": process("this", is_peer=True),
    }
    results = take_turns(None, sides, range(2, 6), seconds=0)
    assert list(results) == [OURS, "broken", "sound"]
    assert "no_such_module" in results["broken"]["error"]
    assert len(results[OURS]["seconds"]) == len(results["sound"]["seconds"]) == 2


def test_the_table_has_the_worst_ratio_first_against_the_fastest_peer_for_equal_work():
    ours = timed(1.0, 1.0, 2.0, work=100, is_peer=False)
    cases = {
        "broken": {OURS: {"error": "MemoryError"}},
        "train_a": {OURS: ours, "slow": timed(5.0, work=50), "fast": timed(8, 9, 8, work=100)},
        "train_b": {OURS: ours, "wrong": timed(1, 1, 1, work=200, difference=0.3, tolerance=0.1)},
    }
    text = table.ratios({"cases": {name: {"steps": sides} for name, sides in cases.items()}})
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]
    assert [(row[0], row[1], row[2], row[5]) for row in rows] == [
        ("`train_b`", "100/s", "0.50 (0.25–0.50)", "wrong; wrong differs by 0.3"),
        ("`train_a`", "100/s", "8.00 (4.00–9.00)", "fast"),
        ("`broken`", "failed", "", ""),
        ("Geometric mean of `train_*`", "", "2.00", ""),
    ]
