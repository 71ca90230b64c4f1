"""Many streams on shared frozen models, which is what an adapter actor is."""

from typing import Any

from stream_adapters.device import pick_device
from stream_adapters.models.classifier import Classifier
from stream_engine.runtime.adaptation import Adaptation
from stream_engine.runtime.messages import Condition, Plan


class AdapterHost:
    def __init__(self, device: str) -> None:
        self.device = pick_device(device)
        self._models: dict[str, Classifier] = {}
        self._streams: dict[str, Adaptation] = {}

    def open(
        self,
        stream: str,
        key: str,
        model: Classifier | None,
        plan: Plan,
        data: bytes | None,
        version: int | None,
    ) -> Condition:
        """Start a stream, from a snapshot's `data` if there is any. A model is needed once for each `key`."""
        if model is not None and key not in self._models:
            self._models[key] = model.on(self.device)
        self._streams[stream] = Adaptation(self._models[key], plan)
        return self._streams[stream].begin(data, version)

    def call(self, stream: str, method: str, *arguments: Any) -> Any:
        """Call a method of the stream's `Adaptation`."""
        return getattr(self._streams[stream], method)(*arguments)

    def close(self, stream: str) -> None:
        self._streams.pop(stream, None)
