"""Starting actors, for runs and benchmarks alike."""

from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stream_engine.errors import RunError
from stream_engine.runtime.placement import Placement
from stream_engine.settings import ModelSettings

READY_SECONDS = 120


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def threads_for(placement: Placement, settings: ModelSettings) -> int:
    """On this machine no more than torch uses in one process, which keeps the two ways' results equal."""
    most = placement.cpus if isinstance(settings.ray, str) else torch.get_num_threads()
    return max(1, min(placement.cpus, most))


def on_this_node(kind: type) -> Any:
    """An actor class for reading files and cameras, which are named as this machine sees them."""
    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(kind)


def wait_until_ready(first_calls: list[Any], placement: Placement) -> list[Any]:
    """The results of each actor's first call. Ray would wait for ever for resources that never come."""
    try:
        return ray.get(first_calls, timeout=READY_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise RunError(
            f"No room for the actors after {READY_SECONDS} s. Each needs {placement.cpus} CPUs and "
            f"{placement.gpus} GPUs, and the cluster has {ray.available_resources()} free."
        ) from None
    except ray.exceptions.RayError as error:
        raise RunError(f"An actor could not start: {str(error).splitlines()[-1]}") from error
