"""The most that a device can compute and hold."""

import re
import resource
import sys
import time
from functools import cache

import torch

from pipeline.hardware import DTYPES, device_name

# Dense 16-bit TFLOP/s with fp32 accumulation, as the makers state them. The first match counts.
GPU_PEAKS = {
    r"\bB200\b": 2250,
    r"\bH[12]00\b.*NVL": 835,
    r"\bH100\b.*PCIe": 756,
    r"\bG?H[12]00\b": 989,
    r"\bA100\b": 312,
    r"\bL40S\b": 362,
    r"\bL40\b": 181,
    r"\bL4\b": 121,
    r"\bA40\b": 150,
    r"\bA10\b": 125,
    r"\bV100\b.*PCIe": 112,
    r"\bV100\b": 125,
    r"\bT4\b": 65,
    r"RTX 4090$": 165,
    r"RTX 3090$": 71,
    r"\bMI300X\b": 1307,
}
LONG_ENOUGH_S = 0.004
MATRIX_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)


def peak_rate(device: torch.device, precision: str) -> float:
    """FLOP/s."""
    return listed_rate(device_name(device), precision) or matmul_rate(device, precision)


def listed_rate(name: str, precision: str) -> float | None:
    if precision == "fp32" or "MIG" in name:
        return None
    return next((peak * 1e12 for pattern, peak in GPU_PEAKS.items() if re.search(pattern, name, re.IGNORECASE)), None)


@cache
def matmul_rate(device: torch.device, precision: str) -> float:
    """The best FLOP/s of square matrix products, of growing size until one takes a few milliseconds."""
    best = 0.0
    for size in MATRIX_SIZES:
        matrix = torch.linspace(-1, 1, size, device=device, dtype=DTYPES[precision]).repeat(size, 1)
        product = torch.empty_like(matrix)
        seconds = min(_timed_product(matrix, product) for _ in range(4))
        best = max(best, 2 * size**3 / seconds)
        if seconds > LONG_ENOUGH_S:
            break
    return best


def _timed_product(matrix: torch.Tensor, product: torch.Tensor) -> float:
    start = time.perf_counter()
    torch.mm(matrix, matrix, out=product)[0, 0].item()  # reading a value waits for the device
    return time.perf_counter() - start


def peak_memory(device: torch.device) -> int:
    """Bytes that this process has held at most: tensors on a GPU, everything on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
