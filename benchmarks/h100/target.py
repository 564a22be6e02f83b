"""H100s that XLA can compile for on a machine that has none."""

import math
from typing import Any

import jax
from jax.experimental import topologies

from adv_core.errors import UserError

# An H100 SXM, as a GpuTargetConfigProto. The figures are those of OpenXLA's h100_sxm.txtpb.
_TARGET = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""


def devices(count: int) -> list[jax.Device]:
    """1 to 8 in one host, or whole hosts of 8. Nothing can run on them."""
    if count < 1 or (count > 8 and count % 8):
        raise UserError(f"There must be 1 to 8 devices, or a multiple of 8, not {count}.")
    shape = f"1x{math.ceil(count / 8)}x{min(count, 8)}"
    try:
        found = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology=shape)
    except (NotImplementedError, RuntimeError):
        raise UserError("JAX's CUDA plugin did not load. Run this through `make h100`.") from None
    return list(found.devices)


def temporary_bytes(compiled: Any) -> int:
    """What a program needs beside its arguments and results."""
    return compiled.memory_analysis().temp_size_in_bytes


def peak_bytes(compiled: Any) -> int:
    """All that a device holds while a program runs: its arguments, results and temporaries."""
    sizes = compiled.memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes
