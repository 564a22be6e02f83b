"""Runs launch/main.py on every host of a TPU pod. It needs only gcloud and Python.

python launch/tpu_pod.py my-pod --zone=us-central2-b -- --config=wt2_mos --workdir=gs://runs/wt2
"""

import argparse
import os
import shlex
import shutil
import sys


def remote_command(checkout: str, flags: list[str], log: str | None) -> str:
    """What each host's shell runs.

    >>> remote_command("my code", ["--config=lm"], None)
    "cd 'my code' && exec .venv/bin/python launch/main.py --config=lm --distributed"
    """
    program = shlex.join([".venv/bin/python", "launch/main.py", *flags, "--distributed"])
    if log is None:
        return f"cd {shlex.quote(checkout)} && exec {program}"
    return f"cd {shlex.quote(checkout)} && (nohup {program} >>{shlex.quote(log)} 2>&1 </dev/null &)"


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
