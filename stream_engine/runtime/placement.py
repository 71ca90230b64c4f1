"""How many adapter actors there are, and what each reserves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stream_engine.errors import UsageError

CORES_PER_ADAPTER = 8


@dataclass(frozen=True)
class Placement:
    count: int
    cpus: int
    gpus: float
    device: str


def place(
    nodes: Sequence[Mapping[str, float]],
    streams: int,
    device: str,
    adapters: int | None = None,
    gpu_share: float | None = None,
) -> Placement:
    """Divide the nodes' resources among at most one actor per stream."""
    cores, gpus = [int(node.get("CPU", 0)) for node in nodes], int(sum(node.get("GPU", 0) for node in nodes))
    if device == "cuda" and not gpus:
        raise UsageError("The device cuda was asked for, but Ray has no GPU. Use cpu or auto.")
    if device in ("auto", "cuda") and gpus:
        count = min(streams, adapters or gpus)
        per_gpu = math.ceil(count / gpus)
        if gpu_share and per_gpu * gpu_share > 1:
            raise UsageError(
                f"{count} actors with {gpu_share} of a GPU each do not fit on {gpus}. Use fewer."
            )
        return Placement(count, 0, gpu_share or math.floor(1e4 / per_gpu) / 1e4, device)
    if device.startswith("cuda:"):  # chosen by the user, so not Ray's to assign
        return Placement(min(streams, adapters or 1), 0, 0, device)
    count = min(streams, adapters or max(1, sum(math.ceil(n / CORES_PER_ADAPTER) for n in cores)))
    # The most cores each can have while all still fit. With more actors than cores, none are reserved.
    fitting = (each for each in range(max(cores), 0, -1) if sum(n // each for n in cores) >= count)
    return Placement(count, next(fitting, 0), 0, "cpu")
