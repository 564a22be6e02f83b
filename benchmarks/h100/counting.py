"""Counting a compiled program's launches, memory traffic and arithmetic, from its HLO."""

import math
import re
from typing import NamedTuple

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # in place; which operand is the update
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([a-z][a-z0-9-]*)\((.*?)\)(, .*)?$")
_EXCHANGES = ("all-reduce", "reduce-scatter", "all-gather")


class Kernel(NamedTuple):
    """The kernels of one name and result shape, summed over a call of the program."""

    name: str
    launches: int
    bytes_moved: int
    matmul_flops: int


class Exchange(NamedTuple):
    """The collectives of one call, by the size of their larger side."""

    bytes_exchanged: int
    bytes_overlapped: int  # of those with a matmul scheduled between their start and their end


class Counts(NamedTuple):
    """What one call of a program does on one device."""

    kernels: list[Kernel]
    unknown_loops: int  # whose trip count XLA does not know; their bodies are counted once
    exchange: Exchange


class _Op(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str
    is_root: bool


_Computation = dict[str, _Op]


def count(hlo: str) -> Counts:
    """Counts launches, memory traffic and arithmetic, with each loop's body times its trip count.

    A fusion, a copy, a collective or a library call (cuBLAS, cuDNN, Triton) is one launch, however
    many kernels it runs, and whether or not a CUDA graph replays it. It reads each operand once
    and writes each result once; of a slice or an update in place, only the part touched counts.
    Every branch of a conditional counts. The arithmetic is that of the matmuls outside cuDNN.
    """
    module = _parse(hlo)
    totals: dict[str, Kernel] = {}
    unknown_loops = exchanged = overlapped = 0
    pending = [("ENTRY", 1)]
    while pending:
        name, times = pending.pop()
        own = _exchange(module[name], module)
        exchanged += times * own.bytes_exchanged
        overlapped += times * own.bytes_overlapped
        for label, op in module[name].items():
            if op.opcode == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
                unknown_loops += not trips
                pending.append((_called(op, "body")[0], times * int(trips[1] if trips else 1)))
            elif op.opcode in ("call", "conditional", "async-start"):
                callees = _called(op, r"(?:to_apply|calls|\w+_computations?)")
                pending += [(callee, times) for callee in callees]
            elif op.opcode not in _FREE and not op.opcode.endswith("-done"):
                key = re.sub(r"[._]\d+|\{.*?\}|/\*.*?\*/", "", f"{label} {op.shape}")
                _, launches, moved, flops = totals.get(key, (key, 0, 0, 0))
                moved += times * _traffic(op, module[name], module)
                flops += times * _flops(op, module[name], module)
                totals[key] = Kernel(key, launches + times, moved, flops)
    return Counts(list(totals.values()), unknown_loops, Exchange(exchanged, overlapped))


def _exchange(ops: _Computation, module: dict[str, _Computation]) -> Exchange:
    """The collectives that one computation starts. It is listed in the order of its schedule."""
    matmuls = total = overlapped = 0
    started: dict[str, tuple[int, int]] = {}
    for label, op in ops.items():
        inner = [x for name in _called(op, "calls") for x in module[name].values()]
        found = [x for x in (op, *inner) if x.opcode.startswith(_EXCHANGES)]
        if op.opcode.endswith("-done"):
            size, before = started.pop(op.operands[0], (0, 0))
            overlapped += size * (matmuls > before)
        elif found and op.opcode.endswith("-start"):
            given = sum(_size(ops[name].shape) for name in op.operands)
            size = given if op in found and "gather" not in op.opcode else 0
            size = size or max(given, _size(found[0].shape) - given * (op in found))
            total, started[label] = total + size, (size, matmuls)
        elif op.opcode == "while" or re.search("cublas|cudnn|gemm", label + op.attributes):
            matmuls += 1
    return Exchange(total, overlapped)


def _parse(text: str) -> dict[str, _Computation]:
    module: dict[str, _Computation] = {}
    for line in text.splitlines():
        if header := re.match(r"(?:(ENTRY) |%(\S+) ).*\{$", line):
            ops = module[header[1] or header[2]] = {}
        elif found := _INSTRUCTION.match(line):
            root, name, shape, opcode, operands, rest = found.groups("")
            ops[name] = _Op(shape, opcode, re.findall(r"%([\w.-]+)", operands), rest, bool(root))
    return module


def _called(op: _Op, attribute: str) -> list[str]:
    lists = re.findall(rf" {attribute}=(%[\w.-]+|\{{.*?\}})", op.attributes)
    return re.findall(r"%([\w.-]+)", " ".join(lists))


def _size(shape: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(b or 8) * math.prod(map(int, re.findall(r"\d+", d))) for b, d in arrays) // 8


def _sides(shape: str) -> list[int]:
    """The sides of an array, or of a tuple's first."""
    return [int(side) for side in re.findall(r"\d+", shape.partition("[")[2].partition("]")[0])]


def _flops(op: _Op, ops: _Computation, module: dict[str, _Computation]) -> int:
    """Twice the multiplications of a `dot`, of a call of cuBLAS, or of those within a fusion."""
    if op.opcode == "fusion":
        inner = module[_called(op, "calls")[0]]
        return sum(_flops(x, inner, module) for x in inner.values())
    axes = re.search(r"lhs_contracting_dim\w+\W+([\d,\"]*)", op.attributes)
    if not axes or "__cudnn" in op.attributes:
        return 0
    left = _sides(ops[op.operands[0]].shape)
    depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes[1]))
    return 2 * depth * math.prod(_sides(op.shape))


def _traffic(op: _Op, ops: _Computation, module: dict[str, _Computation]) -> int:
    if op.opcode == "fusion":
        inner = module[_called(op, "calls")[0]]
        root = next(x for x in inner.values() if x.is_root)
        inputs = [name for name, x in inner.items() if x.opcode == "parameter"]
        return _written(root, inner) + sum(_read(name, inner, inner) for name in inputs)
    written = _written(op, ops)
    if op.opcode == "custom-call":  # a last result of bytes is the library's scratch space
        written = _size(re.sub(r", [su]8\[\d+\]\S*\)$", "", op.shape))
    return written + sum(_read(name, {"": op}, ops) for name in set(op.operands))


def _written(op: _Op, ops: _Computation) -> int:
    if op.opcode in ("tuple", "bitcast"):
        return sum(_written(ops[name], ops) for name in op.operands)
    return _size(ops[op.operands[_UPDATES[op.opcode]]].shape if op.opcode in _UPDATES else op.shape)


def _read(name: str, users: _Computation, ops: _Computation) -> int:
    """The bytes of the value `name` that `users` read."""
    whole, total = _size(ops[name].shape), 0
    for label, user in users.items():
        if name not in user.operands:
            continue
        if user.opcode == "bitcast":
            total += whole if user.is_root else _read(label, users, ops)
        elif user.opcode in _SLICES and user.operands[0] == name:
            total += _size(user.shape)
        elif user.opcode not in _UPDATES or user.operands[0] != name:
            return whole
    return min(whole, total)
