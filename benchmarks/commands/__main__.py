"""A peer's whole process, which does one round. It imports no more than a user's script would."""

import importlib
import json
import sys

from benchmarks.cases import Request

if __name__ == "__main__":
    module, options, request = json.loads(sys.argv[1])
    start = importlib.import_module(f"benchmarks.{module}").start
    print(json.dumps(start(Request(*request), **options)().outputs))
