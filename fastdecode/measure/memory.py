"""Peak memory: what torch has allocated on a GPU, and the resident size of the process on a CPU."""

import ctypes
import gc
import re
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def reset_peak(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(OSError, AttributeError, TypeError):  # Linux only
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int:
    """Since `reset_peak`. Where the system keeps no peak, the present size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return int(psutil.Process().memory_info().rss)
