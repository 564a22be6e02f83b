"""What closing or interrupting a long run does."""

import signal
import subprocess
import sys

from adv_core import load_run
from tests.models import flags_of, write_data
from tests.support import COMMAND


def test_a_run_whose_standard_error_is_closed_trains_on(tmp_path):
    flags = flags_of("adm", write_data("adm", tmp_path), **{"adversary.negatives": "none"})
    command = [*COMMAND, *flags, f"--workdir={tmp_path / 'run'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.close()
    assert process.returncode == 0
    assert load_run(tmp_path / "run").results["step"] == 120


# A call that, like XLA's, lets other threads run but returns to Python for no signal.
BUSY = """
import hashlib, signal
from adv_core.devices.signals import acknowledged_interrupts, deferred_interrupts
signal.signal(signal.SIGINT, signal.default_int_handler)
with acknowledged_interrupts(), deferred_interrupts():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""


def test_ctrl_c_is_answered_in_the_middle_of_a_computation_and_a_second_quits():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", BUSY], **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "Ctrl-C again quits" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
