"""One function, recorded for arguments of one kind. It gives copies, which no later launch can spoil."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from stream_adapters.graphs.pool import Pool
from stream_adapters.graphs.trees import Outline, build, flatten

Flat = Callable[[Sequence[Tensor]], Any]
"""A function of the tensors among its arguments."""

_kept: ContextVar[list[object] | None] = ContextVar("kept", default=None)


def keep_alive(value: object) -> None:
    """Graphs read tensors by address. Call this on one that a recorded function takes from a cache."""
    if (kept := _kept.get()) is not None:
        kept.append(value)


class Recording:
    """A `rehearsal` is the result of a real call. A tensor that both calls return is kept, and not copied."""

    outline: Outline

    def __init__(self, pool: Pool, function: Flat, tensors: Sequence[Tensor], rehearsal: Any) -> None:
        self.pool, self._inputs = pool, pool.inputs_like(tensors)
        self._kept: list[object] = []
        token = _kept.set(self._kept)
        try:
            self._launch, result = pool.record(lambda: function(self._inputs))
        finally:
            _kept.reset(token)
        self.outline, self._results = flatten(result)
        pairs = zip(self._results, flatten(rehearsal)[1], strict=True)
        self._fresh = [index for index, (ours, other) in enumerate(pairs) if ours is not other]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        return build(self.outline, self.run(tensors))

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            torch._foreach_copy_(self._inputs, list(tensors))
        self._launch()
        results = self._results.copy()
        for index, copy in zip(self._fresh, _copies([results[i] for i in self._fresh]), strict=True):
            results[index] = copy
        return results


class DifferentiableRecording(Recording):
    """A pass, and the backward pass to its `weights` and arguments. Between the two, it holds its pool."""

    def __init__(
        self, pool: Pool, function: Flat, tensors: Sequence[Tensor], net: nn.Module, weights: list[Tensor]
    ) -> None:
        self._weights, leaves = weights, list[Tensor]()
        self._followed = [index for index, each in enumerate(tensors) if each.requires_grad]

        def from_leaves(given: Sequence[Tensor]) -> Any:
            given = [each.detach().requires_grad_(i in self._followed) for i, each in enumerate(given)]
            with _stand_ins(net, weights) as stand_ins:
                leaves[:] = [*stand_ins, *(given[index] for index in self._followed)]
                return function(given)

        with torch.autograd.set_multithreading_enabled(False):
            rehearsal = from_leaves(tensors)
            ends = [each for each in flatten(rehearsal)[1] if each.requires_grad]
            self._seeds = [torch.zeros_like(each) for each in ends]
            torch.autograd.grad(ends, leaves, self._seeds, allow_unused=True)
            super().__init__(pool, from_leaves, tensors, rehearsal)
            self.ends = [index for index, each in enumerate(self._results) if each.requires_grad]
            ends = [self._results[index] for index in self.ends]
            self._launch_back, self._gradients = pool.record(
                lambda: torch.autograd.grad(ends, leaves, self._seeds, materialize_grads=True)
            )
        for index in self._fresh:
            self._results[index] = self._results[index].detach()

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        results = self.run(tensors)
        sources = *self._weights, *(tensors[index] for index in self._followed)
        ends = _Attach.apply(self, [results[index] for index in self.ends], *sources)
        for index, end in zip(self.ends, ends, strict=True):
            results[index] = end
        return build(self.outline, results)

    def backward(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(self._seeds, list(gradients))
        self._launch_back()
        return _copies(self._gradients)


class _Lease:
    def __init__(self, recording: DifferentiableRecording) -> None:
        self.recording, recording.pool.lease = recording, ref(self)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: DifferentiableRecording, ends: list[Tensor], *_: Tensor) -> Any:
        ctx.lease = _Lease(recording)
        return tuple(ends)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        lease, ctx.lease = ctx.lease, None
        if lease is None:
            raise RuntimeError("A pass that was replayed as a CUDA graph can be differentiated only once.")
        return None, None, *lease.recording.backward(gradients)


@contextmanager
def _stand_ins(net: nn.Module, weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """New leaves on the weights' memory. Autograd ties a leaf to the CUDA stream of its first use."""
    leaves = {weight: nn.Parameter(weight.detach()) for weight in weights}
    held = [(it._parameters, name, p) for it in net.modules() for name, p in it._parameters.items()]
    for table, name, weight in held:
        table[name] = leaves.get(weight, weight)  # type: ignore[arg-type]
    try:
        yield list(leaves.values())
    finally:
        for table, name, weight in held:
            table[name] = weight


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(list(tensors), True)) if tensors else []  # True changes no type
