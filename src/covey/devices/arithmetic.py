"""What a device computes in, how exactly, and how fast."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from covey.devices.kinds import GPU, NPU, describe, is_accelerator, kind_of, runtime
from covey.devices.queues import Mark

# Dense bf16 TFLOP/s, from the makers' data sheets. The first name that a card's own contains applies. Ascend's are
# timed, since chips of one generation differ widely.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "MI300X": 1307,
    "MI325X": 1307,
    "MI350X": 2300,
    "MI355X": 2500,
}


def preferred_dtype(device: torch.device) -> torch.dtype:
    options = {"including_emulation": False} if kind_of(device) is GPU else {}
    return torch.bfloat16 if is_accelerator(device) and runtime(device).is_bf16_supported(**options) else torch.float32


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if kind_of(device) is NPU else torch.float64


def has_guarded_adamw(device: torch.device) -> bool:
    """Whether torch's fused AdamW obeys `grad_scale` and `found_inf`. Ascend's takes both, and ignores them."""
    return kind_of(device) is not NPU


@contextmanager
def exact_float32() -> Iterator[None]:
    """No rounding to tf32, which cuDNN does by default, and matrix products do in NVIDIA's containers.

    Nor to Ascend's hf32, which its convolutions do by default.
    """
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    rounded, used_cudnn = matmul.fp32_precision == "tf32", cudnn.enabled
    npu = getattr(torch, NPU.type, None)
    rounding = [switch for switch in (npu.matmul, npu.conv) if switch.allow_hf32] if npu else []
    # Torch has two spellings of this switch, which must agree. The newer is safe to read, and the older sets both.
    matmul.allow_tf32, cudnn.enabled = False, False
    for switch in rounding:
        switch.allow_hf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.enabled = rounded, used_cudnn
        for switch in rounding:
            switch.allow_hf32 = True


def attention_for_changing_shapes() -> AbstractContextManager[None]:
    """Keeps torch's attention off cuDNN, which makes a new plan, slowly, for every length that it meets."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@cache
def peak_flops(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> float:
    """Operations a second: the maker's figure if we have it, or else that of a matrix product, timed once."""
    listed = next((rate * 1e12 for name, rate in _PEAK_TFLOPS.items() if name in describe(device)), None)
    if listed and dtype == torch.bfloat16:
        return listed

    def seconds(matrix: Tensor) -> float:
        Mark(device).wait()
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        Mark(device).wait()
        return time.perf_counter() - start

    best = 0.0
    for size in (128, 256, 512, 1024, 2048, 4096):
        matrix = torch.ones(size, size, dtype=dtype, device=device)
        least = min(seconds(matrix) for _ in range(3))
        rate = 2 * size**3 / least
        # On a busy machine a small product's time is all waiting, and the rate still leaps from one size to the next.
        settled, best = rate < 3 * best, max(best, rate)
        if settled and least > 0.003:  # the next would take eight times as long
            break
    return best


@cache
def num_processors(device: torch.device) -> int:
    """How many programs of a kernel it takes to give the whole device work."""
    return torch.cuda.get_device_properties(device).multi_processor_count if kind_of(device) is GPU else 4


@cache
def is_hopper_class(device: torch.device) -> bool:
    """Such a card has over 200 KB of shared memory, and can start a kernel while the one before it is finishing."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


def can_choose_pointers(device: torch.device) -> bool:
    """Whether Triton compiles a `tl.where` between pointers into two tensors. Its backend for AMD fails on one."""
    return not (kind_of(device) is GPU and torch.version.hip)
