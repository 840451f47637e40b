"""The only file that tells kinds of device apart."""

import logging
import mmap
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from covey.errors import UserError

logger = logging.getLogger(__name__)

TRITON_DEVICE_TYPES = ("cuda",) if find_spec("triton") else ()
# Dense bf16 TFLOP/s, from the makers' data sheets. The first name that a card's own contains applies.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def choose(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"system.device is {name}, but torch {torch.__version__} sees no GPU. "
            "Install a build of torch for your GPU, or set system.device=cpu."
        )
    return torch.device("cuda", torch.cuda.current_device())


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_accelerator(device) else f"CPU, {torch.get_num_threads()} threads"


def peak_flops(device: torch.device) -> float | None:
    return next((rate * 1e12 for name, rate in _PEAK_TFLOPS.items() if name in describe(device)), None)


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def runs_triton(device: torch.device) -> bool:
    return device.type in TRITON_DEVICE_TYPES


def preferred_dtype(device: torch.device) -> torch.dtype:
    native_bf16 = is_accelerator(device) and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bf16 else torch.float32


def current(device: torch.device) -> AbstractContextManager[None]:
    """Triton launches on the calling thread's current device, which in a new thread is the first."""
    return torch.cuda.device(device) if is_accelerator(device) else nullcontext()


@contextmanager
def own_queue(device: torch.device) -> Iterator[None]:
    """The calling thread's work goes ahead of other threads', and never waits for theirs to finish."""
    if not is_accelerator(device):
        yield
        return
    with torch.cuda.stream(_urgent_stream(device)):
        yield


@cache
def _urgent_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if is_accelerator(device) else tensor


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The function waits for that, but not for work that is queued later, and returns it."""
    if not is_accelerator(tensor.device):
        return lambda: tensor
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


def host_buffer(size: int, device: torch.device) -> memoryview:
    """Zeroed host memory that the device can copy from and to while it computes, for as long as this object lives.

    Torch's own pinned memory comes in powers of two, so it can take twice what was asked for.
    """
    pages = mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY)
    buffer = memoryview(pages)
    if not is_accelerator(device):
        return buffer
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):  # a fork would copy every pinned page at once
        with suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, advice))
    # The driver would fault the pages in on one thread, which in a virtual machine is most of what pinning costs.
    address = torch.frombuffer(buffer, dtype=torch.uint8).zero_().data_ptr()
    with current(device):
        if code := int(torch.cuda.cudart().cudaHostRegister(address, len(pages), 0)):
            # CUDA keeps the error until it is read, which torch does, and raises it, after its next kernel.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
            logger.warning(f"{size / 2**30:.1f} GiB of host memory cannot be pinned (error {code}), so it is slower.")
        else:
            weakref.finalize(buffer, _unpin, pages, address, device).atexit = False
    return buffer


def _unpin(pages: mmap.mmap, address: int, device: torch.device) -> None:
    """Holding `pages` keeps them mapped until the driver has let go of them."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


@cache
def num_processors(device: torch.device) -> int:
    """How many programs of a kernel it takes to give the whole device work."""
    return torch.cuda.get_device_properties(device).multi_processor_count if is_accelerator(device) else 4


@cache
def is_hopper_class(device: torch.device) -> bool:
    """Such a card has over 200 KB of shared memory, and can start a kernel while the one before it is finishing."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


def free_memory(device: torch.device) -> int:
    """Bytes that new tensors can take."""
    if not is_accelerator(device):
        return min(psutil.virtual_memory().available, _container_headroom())
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def _container_headroom() -> int:
    """psutil sees the whole machine, but a container is killed at its own limit."""
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no control group, or its limit is "max"
        return sys.maxsize
    return limit - psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    """The most bytes that the run has held on the device. On a CPU, what the process holds now."""
    return torch.cuda.max_memory_allocated(device) if is_accelerator(device) else psutil.Process().memory_info().rss


@contextmanager
def exact_float32() -> Iterator[None]:
    """No rounding to tf32, which cuDNN does by default, and matrix products do in NVIDIA's containers."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    rounded, used_cudnn = matmul.fp32_precision == "tf32", cudnn.enabled
    # Torch has two spellings of this switch, which must agree. The newer is safe to read, and the older sets both.
    matmul.allow_tf32, cudnn.enabled = False, False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.enabled = rounded, used_cudnn


def attention_for_changing_shapes() -> AbstractContextManager[None]:
    """Keeps torch's attention off cuDNN, which makes a new plan, slowly, for every length that it meets."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def can_record(step: Callable[[], None], device: torch.device) -> bool:
    """Whether `step`, which has run before, can be recorded: it may not wait for the device, as some layers do."""
    if device.type != "cuda":
        return False
    try:
        with _forbid_waiting():
            step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    return True


@contextmanager
def _forbid_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class Recorder:
    """Records functions as CUDA graphs that share their working memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """A replay of `step`. Every tensor that it touches must stay at its address."""
        step()  # compiling and tuning cannot be recorded, so get them done
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # `torch.cuda.graph` would also empty the allocator's cache each time, which takes longer than recording.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool)
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay
