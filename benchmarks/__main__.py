"""`python -m benchmarks`."""

from benchmarks.cases import CASES
from benchmarks.measure import main

main(CASES)
