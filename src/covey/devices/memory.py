"""How much memory there is, giving it back, and pinning the host's."""

import gc
import logging
import mmap
import weakref
from contextlib import suppress

import psutil
import torch

from covey.devices import host
from covey.devices.kinds import GPU, is_accelerator, kind_of, runtime
from covey.devices.queues import current

logger = logging.getLogger(__name__)

_still_pinned: list[tuple[mmap.mmap, int, torch.device]] = []  # host buffers that nothing uses


def total_memory(device: torch.device) -> int:
    if not is_accelerator(device):
        return host.total()
    return runtime(device).get_device_properties(device).total_memory


def free_memory(device: torch.device) -> int:
    """Bytes that new tensors can take."""
    if not is_accelerator(device):
        return host.available()
    own = runtime(device)
    free, total = own.mem_get_info(device)
    tells_limit = hasattr(own, "get_per_process_memory_fraction")  # torch_npu 2.9 does not
    allowed = int(total * own.get_per_process_memory_fraction(device)) if tells_limit else total
    return min(free + own.memory_reserved(device), allowed) - own.memory_allocated(device)


def peak_memory(device: torch.device) -> int:
    """The most bytes that the run has held on the device. On a CPU, what the process holds now."""
    if not is_accelerator(device):
        return psutil.Process().memory_info().rss
    return runtime(device).max_memory_allocated(device)


def reclaim_memory(device: torch.device) -> None:
    """Free the tensors that only garbage holds, and hand back the allocator's spare blocks. It is slow."""
    gc.collect()
    while _still_pinned:
        _unpin(*_still_pinned.pop())
    drop_spare_blocks(device)


def drop_spare_blocks(device: torch.device) -> None:
    if is_accelerator(device):
        runtime(device).empty_cache()


def can_pin(device: torch.device) -> bool:
    """Whether `host_buffer` pins for it. torch_npu 2.9 can pin only memory that it has allocated itself."""
    return kind_of(device) is GPU


def host_buffer(size: int, device: torch.device) -> memoryview:
    """Zeroed host memory that the device can copy from and to while it computes, for as long as this object lives.

    Torch's own pinned memory comes in powers of two, so it can take twice what was asked for.
    """
    pages = mmap.mmap(-1, max(1, size), access=mmap.ACCESS_COPY)
    buffer = memoryview(pages)
    if not can_pin(device):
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
    if torch.cuda.is_current_stream_capturing():  # garbage is collected at any time, and this would spoil the graph
        _still_pinned.append((pages, address, device))
        return
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
