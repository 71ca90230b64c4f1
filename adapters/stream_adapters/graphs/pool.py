"""The memory that graphs compute in, and all that is particular to CUDA."""

import functools
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Launch = Callable[[], None]


class Pool:
    """Graphs of one pool write over each other's results, so any number take the room of about one."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.size = device, 0
        self.lease: Callable[[], object] = lambda: None
        """Gives something for as long as a backward pass needs what is in the pool."""
        self._inputs: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self._open()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @staticmethod
    def queue(device: torch.device) -> Hashable:
        """Work is in order only within one CUDA stream, so each has pools of its own."""
        return torch.cuda.current_stream(device)

    def capacity(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def inputs_like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Fixed places to copy arguments to, which the pool's graphs share."""
        keys = ((index, each.shape, each.stride(), each.dtype) for index, each in enumerate(tensors))
        return [
            self._inputs.setdefault(key, each.detach().clone())
            for key, each in zip(keys, tensors, strict=True)
        ]

    def record(self, function: Callable[[], Any]) -> tuple[Launch, Any]:
        """Call a function without running its kernels. Its result is where each launch will leave one."""
        torch.cuda.empty_cache()  # the allocator cannot free any while it records
        before = torch.cuda.memory_reserved(self.device)
        try:
            with self._recording() as graph:
                result = function()
        except Exception:
            # A failure leaves the allocator recording, and the random generator too until the next success.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(_side_stream(self.device).device_index, self._handle)
            self._open()
            raise
        self.size += torch.cuda.memory_reserved(self.device) - before
        return graph.replay, result

    def _open(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        with self._recording() as self._anchor:  # torch cannot use a pool again once it has no graph
            torch.zeros(1, device=self.device)

    @contextmanager
    def _recording(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph would spoil this one
        torch._C._cuda_clearCublasWorkspaces()  # so that the graph's workspace is in the pool
        try:
            with torch.cuda.stream(_side_stream(self.device)):
                graph.capture_begin(self._handle, capture_error_mode="relaxed")
                try:
                    yield graph
                finally:
                    graph.capture_end()
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            if collecting:
                gc.enable()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA does not record the default stream."""
    return torch.cuda.Stream(device)
