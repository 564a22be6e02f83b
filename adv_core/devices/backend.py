"""What the backend can do, be it a CPU, a GPU of some generation or a TPU, and XLA's options."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from adv_core.display import say
from adv_core.errors import UserError

# TPUs and recent GPUs round a float32 matmul's operands to bfloat16 or TF32 unless told not to.
float32_matmuls = functools.partial(jax.default_matmul_precision, "float32")

_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # where there is AVX-512, XLA takes only 256
# XLA's default matmul library on a CPU is tuned for large matrices. With a side of 50 to 300, Eigen
# is faster, so that library is left only the reductions.
_SMALL_MATMUL_OPTIONS = _CPU_OPTIONS | {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"
}
# A loop is one CUDA graph, which the host launches once. XLA takes only a whole list here, with no
# "+WHILE". Collectives stay out of the graphs, and run beside the matmuls.
_GPU_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,WHILE",
    "xla_gpu_enable_latency_hiding_scheduler": True,
}
# cuBLAS adds a bias and a ReLU within its matmul, unless XLA has merged that with its neighbours.
_GPU_TRANSFORMER_OPTIONS = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_cublaslt": True,
    "xla_gpu_dot_merger_threshold_mb": 0,
}

_BFLOAT16_WIDTH = 64
_TILE = 64
_UNROLL = 5  # it divides every padded length of a variable window


def devices() -> list[jax.Device]:
    """The devices to compute on: all that JAX sees, on all hosts."""
    return jax.devices()


def is_cpu() -> bool:
    """Whether JAX has found no accelerator."""
    return jax.default_backend() == "cpu"


def memory_limit() -> float | None:
    """The bytes that JAX may use on each device; None for a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def describe_devices() -> str:
    """The devices in words, such as "8 × TPU v4 of 2 hosts"."""
    text = f"{len(devices())} × {devices()[0].device_kind}"
    return f"{text} of {jax.process_count()} hosts" if jax.process_count() > 1 else text


def matmul_dtype(precision: str, cpu_width: int = 0) -> DTypeLike:
    """The type of matmuls' operands in training. `auto` is bfloat16 if all devices have it.

    Args:
      precision: the config's.
      cpu_width: the width of a model that may take a CPU's bfloat16, as it does if it is wide
        enough to repay the casts. Only layers built on `matmul.matmul` gain from it.
    """
    if precision != "auto":
        return jnp.dtype(precision)
    if cpu_width >= _BFLOAT16_WIDTH and devices()[0].platform == "cpu" and _cpu_has_bfloat16():
        return jnp.bfloat16
    return jnp.bfloat16 if all(map(_has_bfloat16, devices())) else jnp.float32


def check_precision(precision: str) -> None:
    """Raises `UserError` for bfloat16 on a card before Ampere, where attention does not compile."""
    for device in devices():
        if precision == "bfloat16" and _is_nvidia(device) and not _has_bfloat16(device):
            raise UserError(f"The {device.device_kind} has no bfloat16. Set precision=auto.")


def matmul_precision(dtype: DTypeLike) -> lax.Precision:
    """The `precision` for a matmul whose operands were cast to `dtype`, and for its gradients.

    A half-precision matmul with a float32 result has float32 matmuls for gradients. Left to
    `float32_matmuls`, those would take the slow path that mixed precision is there to avoid.
    """
    return lax.Precision.DEFAULT if jnp.dtype(dtype).itemsize < 4 else lax.Precision.HIGHEST


def power_of_two(size: int) -> int:
    """Returns the least one that holds `size`, so that few shapes are compiled."""
    return 1 << (size - 1).bit_length()


def aligned(size: int) -> int:
    """The size to pad a matrix's side to. An accelerator would otherwise pad it at every use."""
    return size if is_cpu() else size + -size % _TILE


def scan_unroll() -> int:
    """The time steps in one turn of a recurrent loop. They share its bookkeeping kernels."""
    return 1 if is_cpu() else _UNROLL


def has_cudnn_attention(dtype: DTypeLike, head_size: int, length: int, masked: bool = True) -> bool:
    """Whether cuDNN's attention applies. It needs half precision and sizes that it knows.

    Under a mask other than the causal one, keys that end halfway through a tile of 128 can give
    NaN gradients on Hopper (pytorch/pytorch#196678).
    """
    if masked and length % 128 == 64:
        return False
    fits = head_size % 8 == 0 and head_size <= 128 and length % 2 == 0
    return fits and dtype == jnp.bfloat16 and all(map(_is_ampere_or_later, devices()))


def without_mask_gradient() -> contextlib.AbstractContextManager[Any]:
    """Keeps cuDNN's attention from computing its mask's gradient. JAX has no public switch."""
    module = sys.modules.get("jax._src.cudnn.fused_attention_stablehlo")
    if not hasattr(module, "should_export_dbias"):
        return contextlib.nullcontext()
    return mock.patch.object(module, "should_export_dbias", return_value=False)


def step_options() -> dict[str, Any]:
    """`compiler_options` for any training step."""
    if all(map(_is_nvidia, devices())):
        return _usable(_GPU_OPTIONS)
    return _usable(_CPU_OPTIONS) if is_cpu() else {}


def transformer_options() -> dict[str, Any]:
    """`compiler_options` for a Transformer's training step, beside `step_options`."""
    return _usable(_GPU_TRANSFORMER_OPTIONS) if all(map(_is_nvidia, devices())) else {}


def small_matmul_options() -> dict[str, Any]:
    """`compiler_options` for a `jax.jit` of small matmuls. They change only speed and rounding."""
    return _usable(_SMALL_MATMUL_OPTIONS) if is_cpu() else {}


def _usable(options: dict[str, Any]) -> dict[str, Any]:
    """Those that XLA has, and that the user has not set."""
    flags = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: x for name, x in options.items() if name not in flags and _is_known(name, x)}


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA's options come and go, so each is tried first. A refusal costs only speed."""
    try:
        with jax.default_device(None):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        say(f"JAX {jax.__version__} refuses {name}={value}, so training may be slower.")
        return False
    return True


def _is_nvidia(device: jax.Device) -> bool:
    is_version = re.fullmatch(r"\d+\.\d+", _architecture(device))
    return "AMD" not in device.device_kind and bool(is_version)


def _is_ampere_or_later(device: jax.Device) -> bool:
    """Whether this is an NVIDIA GPU of compute capability 8 or more. A T4 or a V100 is not."""
    return _is_nvidia(device) and float(_architecture(device)) >= 8


def _has_bfloat16(device: jax.Device) -> bool:
    """Whether it multiplies bfloat16 in hardware. Emulation is slower than float32."""
    is_recent_amd = re.match(r"gfx(908|90a|9[4-9]\w|1[1-9]\d\w)", _architecture(device))
    return device.platform == "tpu" or _is_ampere_or_later(device) or bool(is_recent_amd)


def _cpu_has_bfloat16() -> bool:
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "avx512_bf16" in flags.read_text(encoding="utf-8")


def _architecture(device: jax.Device) -> str:
    """A GPU's architecture, such as "8.0" (NVIDIA) or "gfx90a" (AMD). Empty for other devices."""
    return str(getattr(device, "compute_capability", ""))
