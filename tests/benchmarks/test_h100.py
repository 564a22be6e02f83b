import json
import subprocess

import pytest

from benchmarks.h100 import counting
from tests.support import ROOT

PROGRAM = """
%row (p: f32[10,100], i: s32[]) -> f32[1,100] {
  %p = f32[10,100]{1,0} parameter(0)
  %i = s32[] parameter(1)
  ROOT %slice = f32[1,100]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,100}
}

%turn (carry: (f32[10,100], s32[])) -> f32[1,100] {
  %x = f32[10,100]{1,0} parameter(0)
  %t = s32[] parameter(1)
  ROOT %fusion.1 = f32[1,100]{1,0} fusion(%x, %t), kind=kLoop, calls=%row
}

ENTRY %main (a: bf16[50], b: bf16[25]) -> bf16[50] {
  %a = bf16[50]{0} parameter(0)
  %b = bf16[25]{0} parameter(1)
  %early = bf16[50]{0} all-reduce-start(%a), channel_id=1
  %known = f32[] while(%a), body=%turn, backend_config={"known_trip_count":{"n":"7"}}
  %early-end = bf16[50]{0} all-reduce-done(%early)
  %late = bf16[25]{0} all-reduce-start(%b), channel_id=2
  %late-end = bf16[25]{0} all-reduce-done(%late)
  ROOT %unknown = f32[] while(%a), body=%turn
}
"""


def test_a_loops_kernels_count_once_a_turn_and_read_only_their_slices():
    counts = counting.count(PROGRAM)
    assert counts.kernels[-1] == ("fusion f32[1,100]", 8, 8 * (400 + 4 + 400), 0)
    assert counts.unknown_loops == 1
    assert counts.exchange == (150, 100)


def test_an_exchange_in_a_loop_counts_once_a_turn():
    gather = """%g = (f32[10,100]{1,0}, f32[20,100]{1,0}) all-gather-start(%x), channel_id=3
  %g-end = f32[20,100]{1,0} all-gather-done(%g)
  ROOT %fusion.1"""
    exchange = counting.count(PROGRAM.replace("ROOT %fusion.1", gather)).exchange
    assert exchange == (150 + 8 * 8000, 100)


def test_the_arithmetic_of_a_fused_matmul_and_of_cublas_counts_once_a_turn():
    dot = "%dot = f32[10,10]{1,0} dot(%p, %p), lhs_contracting_dims={1}, rhs_contracting_dims={1}"
    cublas = (
        '%call = (f32[100,100]{1,0}, s8[64]{0}) custom-call(%x, %x), backend_config={"dot_dimension'
        '_numbers":{"lhs_contracting_dimensions":["0"],"rhs_contracting_dimensions":["0"]}}'
    )
    program = PROGRAM.replace("ROOT %slice", f"{dot}\n  ROOT %slice")
    program = program.replace("ROOT %fusion.1", f"{cublas}\n  ROOT %fusion.1")
    flops = [kernel.matmul_flops for kernel in counting.count(program).kernels[-2:]]
    assert flops == [8 * 2 * 100 * 10 * 100, 8 * 2 * 10 * 100 * 10]


@pytest.mark.slow
def test_the_recorded_counts_still_hold():
    if not (ROOT / ".venv" / "cuda").exists():
        pytest.skip("needs the CUDA wheels of `make h100`")
    lines = (ROOT / "docs" / "results" / "h100.jsonl").read_bytes().splitlines()
    recorded = {line["case"]: line for line in map(json.loads, lines) if "devices" not in line}
    command = ["make", "--silent", "--no-print-directory", "h100", "ARGS=ptb_awd loss"]
    for line in map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines()):
        for key in ("launches", "bytes_moved", "temporary_bytes", "unknown_loops"):
            assert line[key] <= 1.02 * recorded[line["case"]][key]
