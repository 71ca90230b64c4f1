"""A stream's labels on their way to a learner that uses them, and the frames that are worth naming."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stream_adapters import AdapterError, Learner, Output, Teachable, usefulness
from stream_engine.examples import Examples
from stream_engine.runtime.pictures import RecentFrames, encoded
from stream_sources.images import Image
from stream_sources.labels import Classes

OFFERED = 12  # frames
_HALF_LIFE = 2000  # frames, after which a frame counts as half as useful
_SAME_VIEW = 0.98  # the cosine from which two frames are too alike to offer both


@dataclass(frozen=True)
class _Candidate:
    frame: int
    usefulness: float
    class_name: str
    key: Tensor
    image: Image


class Teaching:
    """Frames are kept in memory only, and sway no answer until they are named."""

    def __init__(self, learner: Learner[Any], folder: Examples | None) -> None:
        self._folder, self._shown = folder, list[str]()
        self._learner, self._recent, self._offered = learner, RecentFrames(), list[_Candidate]()
        self._names, self._classes = list[str](), Classes([])

    def begin(self, state: Mapping[str, Any]) -> None:
        """Teach what was carried over from another model, and what the learner has not seen of the folder."""
        self._shown = state.get("shown", [])
        if carried := state.get("carried", {}).get("taught"):
            self._learner.teach(*carried)
        if self._folder:
            new, self._shown = self._folder.beyond(self._shown)
            self.show(new)

    def state_dict(self) -> dict[str, Any]:
        return {"shown": self._shown}

    def class_id(self, name: str) -> int | None:
        names = self._learner.class_names
        return names.index(spelled) if (spelled := str(self.spelled([name])[0])) in names else None

    def spelled(self, labels: list[int | str | None]) -> list[int | str | None]:
        """So that `Blue cap` and `blue_cap` are one class, as they are for the model's own."""
        names, found = list(self._learner.class_names), list[int | str | None]()
        for label in labels:
            if isinstance(label, str) and (label := label.strip()):
                if self._names != names:
                    self._names, self._classes = (
                        list(names),
                        Classes(names, self._learner.source.card.aliases),
                    )
                if (known := self._classes.find(label)) is not None:
                    label = names[known]
                elif self._learner.adds_classes:
                    names.append(label)
            found.append(label)
        return found

    def saw(self, frames: list[int], pixels: Image, output: Output) -> None:
        self._recent.add(frames, pixels)
        if not self._learner.adds_classes or output.features is None:
            return
        scores, rows = usefulness(output).topk(min(OFFERED, len(frames)))
        keys, classes = F.normalize(output.features[rows].float().cpu()), output.classes[rows].tolist()
        for score, row, key, index in zip(scores.tolist(), rows.tolist(), keys, classes, strict=True):
            self._offer(
                _Candidate(frames[row], score, self._learner.class_names[index], key, pixels[row].copy())
            )

    def suggestions(self) -> list[dict[str, Any]]:
        """The most useful first."""
        return [
            {"frame": each.frame, "class_name": each.class_name, "jpeg": encoded(each.image, ".jpg")}
            for each in self._offered
        ]

    def label(self, labels: Mapping[int, int | str]) -> int:
        """Learn from those of the frames that are still at hand, and return their number."""
        found = {each.frame: each.image for each in self._offered if each.frame in labels}
        if found := found | self._recent.take(labels):
            images = torch.from_numpy(np.stack(list(found.values()))).permute(0, 3, 1, 2)
            self._learner.teach(images, self.spelled([labels[frame] for frame in found]))
            self._offered = [each for each in self._offered if each.frame not in found]
        return len(found)

    def show(self, examples: Examples) -> None:
        if not self._learner.adds_classes:
            raise AdapterError("The stream cannot learn new classes. Start it with --teach.")
        if examples.names:
            self._learner.teach(examples.images, self.spelled(list(examples.names)))

    def forget(self, name: str) -> None:
        if not isinstance(self._learner, Teachable):
            raise AdapterError(
                "Only a class that was added with --teach can be forgotten. Reset the stream instead."
            )
        self._learner.forget(str(self.spelled([name])[0]))

    def _offer(self, new: _Candidate) -> None:
        def worth(each: _Candidate) -> float:
            return float(each.usefulness * 0.5 ** ((new.frame - each.frame) / _HALF_LIFE))

        if len(self._offered) == OFFERED and new.usefulness <= worth(self._offered[-1]):
            return
        alike = [each for each in self._offered if each.key @ new.key >= _SAME_VIEW]
        kept = [each for each in self._offered if all(each is not other for other in alike)]
        self._offered = sorted([*kept, max([*alike, new], key=worth)], key=worth, reverse=True)[:OFFERED]
