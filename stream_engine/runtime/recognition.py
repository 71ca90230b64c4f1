"""A stream's gallery and probe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stream_adapters import AdapterError, Gallery, Learner, Probe
from stream_engine.examples import Examples
from stream_engine.runtime.messages import Plan


class Recognition:
    """An image is enrolled once under a name, however often its folder is read again."""

    def __init__(self, learner: Learner[Any], plan: Plan) -> None:
        self._plan, self._enrolled = plan, list[str]()
        self._gallery = Gallery(learner, threshold=plan.unknown_below) if plan.gallery else None
        self._probe = Probe(learner) if plan.probe else None
        self._dormant: dict[str, Any] = {}

    def begin(self, state: Mapping[str, Any]) -> None:
        """Continue from a snapshot, and add what is new in the folders."""
        self._enrolled, carried = state.get("enrolled", []), state.get("carried", {}).get("gallery")
        if self._gallery is None:  # a run without --gallery must not lose it
            self._dormant = {"carried": {"gallery": carried}} if carried else {}
            self._dormant |= {key: state[key] for key in ("gallery", "enrolled") if key in state}
        elif "gallery" in state:
            self._gallery.load_state_dict(state["gallery"])
        elif carried and carried[1]:
            self._gallery.enrol(*carried)
        if self._plan.gallery:
            self.enrol(self._plan.gallery)
        if self._probe is not None and self._plan.probe:
            self._probe.enrol(self._plan.probe.images, self._plan.probe.names)

    def state_dict(self) -> dict[str, Any]:
        if self._gallery is None:
            return self._dormant
        return {"gallery": self._gallery.state_dict(), "enrolled": self._enrolled}

    def enrol(self, examples: Examples) -> int:
        """Return the number of images that were new."""
        if self._gallery is None:
            raise AdapterError("The stream has no gallery. Start it with --gallery; the folder may be empty.")
        new, enrolled = examples.beyond(self._enrolled)
        if new.names:
            self._gallery.enrol(new.images, new.names)
        self._enrolled = enrolled
        return len(new.names)

    def columns(self, features: Tensor | None) -> dict[str, NDArray[Any]]:
        if self._gallery is None or features is None:
            return {}
        names, similarity = self._gallery.match(features)
        instances = np.array([name or "unknown" for name in names], object)
        return {"instance": instances, "similarity": similarity.cpu().numpy()}

    def gauges(self) -> dict[str, float]:
        accuracy = None if self._probe is None else self._probe.accuracy()
        sizes = {} if self._gallery is None else {"gallery_images": float(len(self._gallery))}
        return sizes if accuracy is None else sizes | {"probe_accuracy_ratio": accuracy}
