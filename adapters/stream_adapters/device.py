"""Choosing a device and preparing the process to compute on it."""

import ctypes
import functools
import platform
from collections import deque
from typing import Any

import torch

from stream_adapters.errors import AdapterError

# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8
_OMP_PAUSE_SOFT = 1
MOST_UPLOADS = 8  # Batches by which the host may be ahead of a GPU. Each holds pinned memory.

_uploads: deque[torch.Event] = deque(maxlen=MOST_UPLOADS)


def pick_device(name: str | torch.device) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N` to a device that exists."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise AdapterError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise AdapterError(f"The device {name!r} is not supported. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise AdapterError(f"The device {name!r} was asked for, but there are {count} GPUs. Use cpu or auto.")
    return device


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Make glibc reuse freed activations instead of unmapping them and faulting them in on every pass."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_ARENA_MAX, 1)
        # A thread may have its own arena already, which unmaps its 64 MiB heaps unless they count as padding.
        libc.mallopt(_M_TOP_PAD, 2**27)


def release_freed_memory() -> None:
    """Return what `keep_freed_memory` has kept so far."""
    if libc := _glibc():
        libc.malloc_trim(0)


def dismiss_helpers() -> None:
    """End the OpenMP threads that torch keeps for the calling thread. They come back when it needs them.

    While a process has more of them than cores, libgomp puts each to sleep after every operation.
    """
    if pause := getattr(_glibc(), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def upload(images: torch.Tensor, device: torch.device, pinned: bool) -> torch.Tensor:
    """Channels-last images on a device. Through `pinned` memory, the host need not wait for the copy."""
    if pinned and images.is_cpu and device.type == "cuda":
        if len(_uploads) == MOST_UPLOADS:
            _uploads[0].synchronize()
        images = torch.empty_like(images, pin_memory=True).copy_(images).to(device, non_blocking=True)
        _uploads.append(torch.cuda.current_stream(device).record_event())
    return images.to(device, memory_format=torch.channels_last)


def sent(values: Any, device: torch.device) -> torch.Tensor:
    """Numbers as a tensor on a device. Unlike `torch.tensor`, this does not wait for a GPU's queued work."""
    return torch.tensor(values).to(device, non_blocking=True)


def wait_for(device: torch.device) -> None:
    """Let queued work finish, so that a clock reading means something."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
