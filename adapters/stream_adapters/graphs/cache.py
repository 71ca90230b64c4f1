"""Decides which calls are recorded, and keeps the graphs of a process within bounds."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from stream_adapters.graphs.pool import Pool
from stream_adapters.graphs.recording import DifferentiableRecording, Flat, Recording
from stream_adapters.graphs.trees import build, flatten

PATIENCE = 2  # Calls of one kind that run eagerly before one is recorded.
MOST_GRAPHS = 512  # in a process, for each takes some of the host's memory
MOST_OPEN = 4  # passes that wait for their backward pass
MEMORY_SHARE = 0.25  # of the card


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.inside = threading.local()
        self.owners: WeakSet[Graphs] = WeakSet()
        self.recordings: WeakSet[Recording] = WeakSet()
        self.pools: dict[Hashable, list[Pool]] = {}
        self.largest = math.inf  # values in an argument

    def pool(self, device: torch.device, differentiable: bool) -> Pool | None:
        pools = self.pools.setdefault((Pool.queue(device), differentiable), [])
        for pool in pools:
            if pool.lease() is None:
                return pool
        if len(pools) == MOST_OPEN:
            return None
        pools.append(Pool(device))
        return pools[-1]

    def overfull(self, pool: Pool) -> bool:
        sizes = (each.size for pools in self.pools.values() for each in pools if each.device == pool.device)
        return sum(sizes) > MEMORY_SHARE * pool.capacity()


_process = _Process()


def forget() -> None:
    """Drop every graph and the memory that it holds. Calls that come again are recorded again."""
    with _process.lock:
        for owner in _process.owners:
            owner.recordings.clear()
        _process.pools.clear()


def suits(net: nn.Module, device: torch.device) -> bool:
    """Whether a network's passes can be replayed. Its hooks would not be called."""
    return Pool.serves(device) and not any(it._forward_hooks or it._forward_pre_hooks for it in net.modules())


class Graphs:
    """Calls the methods of one object, and replays those that come again with arguments of the same shapes.

    Such a method changes no argument and nothing on the host, and changes its object's tensors only in place.
    Whatever else it depends on must be among its arguments. Gradients reach those, and the weights of `net`.
    """

    def __init__(self, enabled: bool, net: nn.Module | None = None) -> None:
        self.enabled, self._net = enabled, nn.Module() if net is None else net
        self.recordings: dict[Hashable, Recording] = {}
        self._seen: Counter[Hashable] = Counter()
        self._refused: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, (self.enabled, self._net)

    def __call__[T](self, method: Callable[..., T], *arguments: Any) -> T:
        name = method.__name__
        if not self.enabled or name in self._refused or getattr(_process.inside, "call", False):
            return method(*arguments)
        outline, tensors = flatten(arguments)
        if torch.is_inference_mode_enabled() or torch.is_autocast_enabled(tensors[0].device.type):
            return method(*arguments)
        forms = [(each.shape, each.stride(), each.dtype, each.requires_grad) for each in tensors]
        kind = name, outline, torch.is_grad_enabled(), *forms
        with _process.lock:
            _process.inside.call = True
            try:
                return self._call(name, kind, lambda given: method(*build(outline, given)), tensors)  # type: ignore[no-any-return]
            finally:
                _process.inside.call = False

    @cached_property
    def _weights(self) -> list[Tensor]:
        return [each for each in self._net.parameters() if each.requires_grad]

    def _call(self, name: str, kind: Hashable, function: Flat, tensors: list[Tensor]) -> Any:
        differentiable = torch.is_grad_enabled() and any(
            it.requires_grad for it in (*self._weights, *tensors)
        )
        pool = _process.pool(tensors[0].device, differentiable)
        if recording := self.recordings.get(key := (kind, pool)):
            return recording(tensors)
        result = function(tensors)
        if pool is None or not self._due(kind, size := max(map(torch.numel, tensors))):
            return result
        try:
            if differentiable:
                recording = DifferentiableRecording(pool, function, tensors, self._net, self._weights)
            else:
                recording = Recording(pool, function, tensors, result)
        except torch.OutOfMemoryError:
            recording = None
        except RuntimeError as error:
            self._refused.add(name)
            reason = str(error.__context__ or error).strip().partition("\n")[0]
            logging.getLogger("stream_engine").warning("A step runs without CUDA graphs: %s", reason)
            return result
        if recording is None or _process.overfull(pool):  # large batches have the least to gain
            _process.largest = size / 2
            forget()
        else:
            self.recordings[key] = recording
            _process.owners.add(self)
            _process.recordings.add(recording)
        return result

    def _due(self, kind: Hashable, size: int) -> bool:
        if len(self._seen) > MOST_GRAPHS:
            self._seen.clear()
        self._seen[kind] += 1
        return (
            self._seen[kind] > PATIENCE
            and size <= _process.largest
            and len(_process.recordings) < MOST_GRAPHS
        )
