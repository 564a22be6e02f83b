"""Holds the manual's PyTorch line for a margin against the lowered logit, in float64.

python -m benchmarks.pytorch.margin
"""

import math
import re
from pathlib import Path

import torch
import torch.nn.functional as F

_PAGE = Path(__file__).parents[2] / "docs" / "losses.md"


def main() -> None:
    """Prints the worst relative errors of the value and the gradient, and fails above 1e-5."""
    (line,) = re.findall(r"^losses = (.*torch.*)", _PAGE.read_text(encoding="utf-8"), re.M)
    plain = torch.logspace(-25, 2.5, 200, requires_grad=True)
    # Two logits with those losses: the target's is 0, and the other's is the log-odds against it.
    wide = plain.detach().double().requires_grad_()
    for margin in (0.05, 1.5, 30.0, 80.0):
        found = eval(line, {"torch": torch, "math": math, "losses": plain, "margin": margin})
        expected = -F.logsigmoid(-margin - torch.log(torch.expm1(wide)))
        (found_slope,) = torch.autograd.grad(found.sum(), plain)
        (expected_slope,) = torch.autograd.grad(expected.sum(), wide)
        pairs = (found, expected), (found_slope, expected_slope)
        errors = [(one / other - 1).abs().max().item() for one, other in pairs]
        print(f"margin {margin}: the value is off by {errors[0]:.1e}, its slope by {errors[1]:.1e}")
        if not all(error < 1e-5 for error in errors):
            raise SystemExit("The manual's line for PyTorch is wrong.")


if __name__ == "__main__":
    main()
