"""The same models, as a good PyTorch user would write them. Nothing else imports torch."""

import ctypes
import platform

# Freed memory is kept for reuse, as it is in our training, and as PyTorch's tuning guide advises.
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD
