"""Compiles training steps for an H100 that is not there, and prints each one's counts as JSON.

A case is a config's name, with any overrides after it (`wmt14_base,micro_batch_size=4096`), or
`loss`, `optax_loss` or `large_loss` for the output layer alone, or `llama_8b` or `llama_8b_lora`
for Llama 3 8B's shape. docs/performance.md says what to install.
"""

import argparse
import json

from adv_core.config import shipped_configs
from adv_core.errors import UserError
from benchmarks.h100 import counting, programs, target


def main() -> None:
    """The command."""
    parser = argparse.ArgumentParser("python -m benchmarks.h100", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all")
    parser.add_argument("--devices", type=int, default=1, help="H100s that share a step")
    parser.add_argument("--memory", type=float, default=80, help="of each, in GiB")
    parser.add_argument("--top", type=int, default=0, help="list so many of the costliest kernels")
    options = parser.parse_args()
    try:
        gpus = target.devices(options.devices)
        names = options.cases or [*shipped_configs(), *programs.LOSSES]
        configs = [programs.config_of(name, options.devices) for name in names]
        for name, config in zip(names, configs, strict=True):
            compiled, about = programs.compile_case(name, config, gpus, options.memory * 2**30)
            counts = counting.count(compiled.as_text() or "")
            line = {
                "case": name,
                "launches": sum(kernel.launches for kernel in counts.kernels),
                "bytes_moved": sum(kernel.bytes_moved for kernel in counts.kernels),
                "matmul_flops": sum(kernel.matmul_flops for kernel in counts.kernels),
                "temporary_bytes": target.temporary_bytes(compiled),
                "peak_bytes": target.peak_bytes(compiled),
                "unknown_loops": counts.unknown_loops,
                **about,
            }
            if options.devices > 1:
                line |= {"devices": options.devices, **counts.exchange._asdict()}
            if options.top:
                for key in ("launches", "bytes_moved"):
                    ranked = sorted(counts.kernels, key=lambda kernel: -getattr(kernel, key))
                    line[f"top_by_{key}"] = ranked[: options.top]
            print(json.dumps(line), flush=True)
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
