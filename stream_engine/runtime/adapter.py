"""Many streams on shared frozen models, which is what an adapter actor is."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import torch

from stream_adapters.device import pick_device
from stream_adapters.models.classifier import Classifier
from stream_engine.errors import Relayed
from stream_engine.runtime.adaptation import Adaptation
from stream_engine.runtime.messages import Condition, Cue, Plan
from stream_sources.images import Image

MOST_POOLED = 64  # frames in a pass that streams share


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

    def infer(self, cues: Mapping[str, Sequence[Cue]], *pixels: Sequence[Image]) -> dict[str, list[Any]]:
        """For each stream, its batches' `Answers` with a `Learned` between each two, as far as it gets.

        Several streams must have one model and one batch each.
        """
        results: dict[str, list[Any]] = {}
        for group in _groups(dict(zip(cues, pixels, strict=True))):
            with ExitStack() as shared:
                images, started = {}, time.perf_counter()
                if len(group) > 1:
                    with suppress(Exception):  # each then makes its own pass, and has its own failure
                        images = {name: self._streams[name].accept(group[name][0]) for name in group}
                        model = self._streams[next(iter(group))].learner.source
                        shared.enter_context(model.quick.together(list(images.values())))
                share = (time.perf_counter() - started) / len(group)
                for name, arrays in group.items():
                    steps = self._steps(name, cues[name], arrays, images.get(name), share)
                    results[name] = _until_failure(steps)
        return results

    def learn(self, streams: Sequence[str]) -> dict[str, list[Any]]:
        """Follow up the last batch of each."""
        return {name: _until_failure(map(Adaptation.learn, [self._streams[name]])) for name in streams}

    def close(self, stream: str) -> None:
        self._streams.pop(stream, None)

    def _steps(
        self,
        stream: str,
        cues: Sequence[Cue],
        pixels: Sequence[Image],
        images: torch.Tensor | None,
        share: float,
    ) -> Iterator[Any]:
        """`share` is the stream's part of the seconds that a shared pass took."""
        for index, (array, cue) in enumerate(zip(pixels, cues, strict=True)):
            if index:
                yield self._streams[stream].learn()
            answers = self._streams[stream].infer(array, cue, images)
            yield replace(answers, seconds=answers.seconds + share)


def _groups(pixels: Mapping[str, Sequence[Image]]) -> Iterator[dict[str, Sequence[Image]]]:
    group: dict[str, Sequence[Image]] = {}
    for name, arrays in pixels.items():
        if group and sum(len(each[0]) for each in (arrays, *group.values())) > MOST_POOLED:
            yield group
            group = {}
        group[name] = arrays
    yield group


def _until_failure(steps: Iterator[Any]) -> list[Any]:
    """A failure is the last result, so that it costs neither the earlier batches nor the other streams."""
    results: list[Any] = []
    try:
        results.extend(steps)
    except torch.AcceleratorError:
        raise
    except Exception as error:  # whatever a learner raised
        results.append(Relayed.of(error))
    return results
