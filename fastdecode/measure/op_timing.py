"""Times one call with cold caches, and measures the roofline that it is held against."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode import native
from fastdecode.measure.bandwidth import read_bandwidth
from fastdecode.measure.timing import wall_seconds
from fastdecode.measure.work import Work
from fastdecode.native import library
from fastdecode.ops.registry import triton_kernels

FLUSH_BYTES = 1 << 28  # read before each call on a CPU, to empty its caches
PRODUCT_SECONDS = 0.02  # a matrix product grows until it takes this long, or reaches the largest size
_PRODUCT_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
_LOOP_OPERATIONS = 1 << 30  # for each thread
_SAMPLES = 9
_ENOUGH_SECONDS = 0.5  # a slow call gets fewer samples


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes a second
    bf16_peak: float  # floating-point operations a second
    fp32_peak: float

    def _arithmetic_seconds(self, work: Work) -> float:
        return work.bf16_flops / self.bf16_peak + work.fp32_flops / self.fp32_peak

    def least_seconds(self, work: Work) -> float:
        return max(work.moved / self.bandwidth, self._arithmetic_seconds(work))

    def limit(self, work: Work) -> str:
        return "memory" if work.moved / self.bandwidth >= self._arithmetic_seconds(work) else "arithmetic"

    def __str__(self) -> str:
        peaks = f"{self.bf16_peak / 1e9:,.0f} GFLOP/s in bf16 and {self.fp32_peak / 1e9:,.0f} in fp32"
        return f"{self.bandwidth / 1e9:,.1f} GB/s, {peaks}"


def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    generator = torch.Generator(device).manual_seed(0)
    rates = []
    for size in _PRODUCT_SIZES:
        matrix = torch.randn(size, size, device=device, dtype=dtype, generator=generator)
        product = functools.partial(torch.mm, matrix, matrix.T, out=torch.empty_like(matrix))
        seconds = min(wall_seconds(product, device) for _ in range(5))
        rates.append(2 * size**3 / seconds)
        if seconds >= PRODUCT_SECONDS:
            break
    return max(rates)


def _loop_rate(device: torch.device) -> float:
    """The rate of a plain loop of multiply-adds. On AMD's CPUs, torch's fp32 products reach under half of it."""
    if device.type != "cpu" or library.why_missing():
        return 0.0
    loop = functools.partial(native.call, "arithmetic", torch.empty(library.threads()), [], [_LOOP_OPERATIONS])
    return library.threads() * _LOOP_OPERATIONS / min(wall_seconds(loop, device) for _ in range(20))


def arithmetic_peaks(device: torch.device) -> tuple[float, float]:
    """Operations a second in bf16 and in fp32. bf16 can always run as fp32."""
    fp32 = max(_product_rate(device, torch.float32), _loop_rate(device))
    return max(fp32, _product_rate(device, torch.bfloat16)), fp32


def measure_roofline(device: torch.device) -> Roofline:
    return Roofline(read_bandwidth(device), *arithmetic_peaks(device))


@functools.lru_cache(maxsize=1)
def _flush_buffer(nbytes: int) -> Tensor:
    return torch.ones(nbytes // 4, dtype=torch.float32, device="cpu")


def cold_seconds(call: Callable[[], object], device: torch.device, period: int = 1) -> float:
    """The time of a call that finds nothing in the caches. On a GPU it is replayed from a CUDA graph.

    It is the median of several samples, each the mean of `period` calls, so that a rare costly call counts in full.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            return float(triton_kernels("tuning").device_seconds(call, period))

    def one_call() -> float:
        _flush_buffer(FLUSH_BYTES).sum()
        return wall_seconds(call, device)

    times: list[float] = []
    while len(times) < _SAMPLES and period * sum(times) < _ENOUGH_SECONDS:
        times.append(statistics.fmean(one_call() for _ in range(period)))
    return statistics.median(times)
