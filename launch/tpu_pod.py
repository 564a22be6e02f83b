"""Runs launch/main.py on every host of a TPU pod. It needs only gcloud and Python 3.8.

python launch/tpu_pod.py my-pod --zone=us-central2-b -- --config=wt2_mos --workdir=gs://runs/wt2
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import sys
import uuid


def remote_command(checkout: str, flags: list[str], log: str | None) -> str:
    """What each host's shell runs. However often it is run, it starts the program once.

    gcloud runs it again whenever ssh ends with status 255, as it does when the connection drops or
    a signal kills the remote shell. So the first attempt leaves a mark, on the host's own disk.
    """
    program = shlex.join([".venv/bin/python", "launch/main.py", *flags, "--distributed"])
    mark = f'"${{TMPDIR:-/var/tmp}}/advtext-launch-{uuid.uuid4().hex}"'
    if log is None:
        # With `exit` last, the shell outlives the program and reports a signal as 128 + its number.
        start, repeated_status = f"{program}; exit $?", 1  # a repeat cannot tell how the run ends
    else:
        start, repeated_status = f"(nohup {program} >>{shlex.quote(log)} 2>&1 </dev/null &)", 0
    notice = "This launch has already started its run here, which may still be going."
    return (
        f"cd {shlex.quote(checkout)} || exit 1; "
        f"if [ -d {mark} ]; then echo {notice} >&2; exit {repeated_status}; fi; "
        f"mkdir {mark} || exit 1; {start}"
    )


def main(arguments: list[str]) -> None:
    """The command."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s TPU --zone=ZONE [options] -- [flags of launch/main.py]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("tpu", help="the pod's name")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="by default, gcloud's own")
    parser.add_argument("--checkout", default="advtext", help="its folder on the hosts, from home")
    parser.add_argument("--log", help="leave the run going, with its output in this file")
    parser.add_argument("--dry-run", action="store_true", help="only print the gcloud command")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, flags = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    if not flags:
        parser.error("give the flags of launch/main.py after --")
    command = [
        *("gcloud", "compute", "tpus", "tpu-vm", "ssh", options.tpu, f"--zone={options.zone}"),
        *([f"--project={options.project}"] if options.project else []),
        "--worker=all",
        f"--command={remote_command(options.checkout, flags, options.log)}",
    ]
    if options.dry_run:
        print(shlex.join(command))
    elif shutil.which("gcloud"):
        os.execvp("gcloud", command)
    else:
        parser.error("gcloud is not installed")


if __name__ == "__main__":
    main(sys.argv[1:])
