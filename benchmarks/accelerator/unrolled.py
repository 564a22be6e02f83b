"""Our side, with another number of time steps in each turn of the LSTM's loop."""

from unittest import mock

from adv_lm.lstm import recurrence
from benchmarks import ours
from benchmarks.cases import Round, Workload


def start(workload: Workload, steps: int) -> Round:
    """The change lasts as long as the side's process."""
    mock.patch.object(recurrence, "scan_unroll", return_value=steps).start()
    return ours.start(workload)
