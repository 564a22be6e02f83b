"""The benchmark's cases for a GPU: beside PyTorch, and beside each choice that rests on counts."""

import os
import sys

from benchmarks import measure
from benchmarks.cases import Case, Side, Steps

LARGE_LOSS = 32_768, 2560, 128_256  # tokens, width and words
_BFLOAT16, _OTHER_MASKS = 0.02, 0.1  # how far a side's losses may be from ours


def cases(is_tiny: bool) -> dict[str, Case]:
    """Returns the cases. A rehearsal has XLA's attention in place of cuDNN's."""
    cudnn = Side("ours", {"changes": {"attention": "auto" if is_tiny else "cudnn"}})
    # cuDNN takes no rows of 64. With no warm-up, the second loss depends on the first gradient.
    attention = {"attention": "xla", "data.max_length": 128, "optimizer.warmup_steps": 1}
    chunks = {f"chunks of {n}": Side("ours", {"chunk_size": n}) for n in (1024, 4096, 8192, 32_768)}
    lstm = {
        "no command buffers": _with_flag("enable_command_buffer="),
        "unrolled by 1": Side("accelerator.unrolled", {"steps": 1}),
        "unrolled by 10": Side("accelerator.unrolled", {"steps": 10}),
        "no split-K": _with_flag("experimental_force_split_k=1"),
        "no Triton": _with_flag("enable_triton_gemm=false"),
    }
    transformer = {
        "no command buffers": _with_flag("enable_command_buffer="),
        "no cuBLASLt": _with_flag("enable_cublaslt=false"),
        "Triton": _with_flag("enable_triton_gemm=true"),
    }
    ptb, wmt14 = Steps("ptb_awd", "ptb", 10), Steps("wmt14_base", "pairs", 4)
    loss = Steps("wt2_awd", "", 1, "loss", sizes=LARGE_LOSS)
    return {
        "attention": _beside(Steps("multi30k_tiny", "pairs", 50, changes=attention), cuDNN=cudnn),
        "ptb_awd": ptb,
        "wt2_mos": Steps("wt2_mos", "wikitext2", 4),
        "wmt14_base": wmt14,
        "wmt14_base_compiled": _beside(wmt14, PyTorch=_pytorch(_OTHER_MASKS, compiles=True)),
        # One peer at a time, since each holds all the logits.
        "loss": _beside(loss, PyTorch=_pytorch(_BFLOAT16, compiles=False)),
        "loss_compiled": _beside(loss, PyTorch=_pytorch(_BFLOAT16, compiles=True)),
        "loss_chunks": _beside(loss, **chunks),
        "lstm_choices": _beside(ptb._replace(changes={"window.variable": False}), **lstm),
        "transformer_choices": _beside(wmt14._replace(changes={"model.layers": 2}), **transformer),
    }


def _beside(case: Steps, **sides: Side) -> Steps:
    """Returns the case with just these other sides, each of which must agree with ours."""
    others = {name: x._replace(tolerance=x.tolerance or _BFLOAT16) for name, x in sides.items()}
    return case._replace(others=others, has_peer=False)


def _pytorch(tolerance: float, compiles: bool) -> Side:
    options = {"is_half": True, "compiles": compiles}
    return Side("pytorch.side", options, is_peer=True, tolerance=tolerance)


def _with_flag(flag: str) -> Side:
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_{flag}"
    return Side("ours", environment={"XLA_FLAGS": flags.strip()})


if __name__ == "__main__":
    measure.main(cases("--tiny" in sys.argv))
