"""What every learner does: answer a batch, then learn from it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from stream_adapters.device import upload
from stream_adapters.errors import AdapterError
from stream_adapters.labels import Label, Labels, check_count, read_labels
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import Options
from stream_adapters.parts.memory import resized
from stream_adapters.parts.norms import Observation
from stream_adapters.parts.values import all_finite, copy_state

Images = Tensor | np.ndarray[Any, np.dtype[np.uint8]]


class Part(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass(frozen=True)
class Output:
    """One row per image, on the learner's device. `classes` is each frame's own answer."""

    logits: Tensor
    probs: Tensor
    classes: Tensor
    features: Tensor | None = None
    smoothed: Tensor | None = None
    evidence: Tensor | None = None
    """The features that the logits were made from, if a method has adapted them apart from `features`."""


@dataclass(frozen=True)
class Answer:
    """A method's result for a batch, with whatever its update needs. `logits` may carry a graph."""

    logits: Tensor
    observation: Observation = field(default_factory=Observation)
    features: Tensor | None = None
    smoothed: Tensor | None = None
    work: Any = None
    evidence: Tensor | None = None


@dataclass(frozen=True)
class Pending:
    """What `learn` needs of an `infer`. It refers to the caller's images and does not copy them."""

    images: Tensor
    answer: Answer
    frames: int


class Learner[OptionsT: Options](ABC):
    """A method supplies `build`, `answer` and `update`. Its docstring's first line is its summary."""

    options_type: ClassVar[type[Options]] = Options
    needs: ClassVar[str] = "any model"
    keeps_graph: ClassVar[bool] = False
    """Whether `update` differentiates the pass that `answer` made."""
    answers_slowly: ClassVar[bool] = False
    """Whether a stream that is behind had better take a `glance` than the method's own answer."""
    compiles: ClassVar[bool] = True
    """False for a method that may hook into the network, or reshape it as it goes."""
    replays: ClassVar[bool] = False
    """Whether its passes may be CUDA graphs: of its networks it changes only tensors, and in place."""
    shares_passes: ClassVar[bool] = False
    """Whether `answer` only needs the frozen model's logits and features, which streams can get together."""
    exportable: ClassVar[bool] = True
    """Whether `model` alone holds what the method has learned."""
    uses_labels: ClassVar[bool] = False
    """Whether `study` learns from labels. No other method is ever shown one."""
    adds_classes: ClassVar[bool] = False
    """Whether a label with a new name adds a class to `class_names`."""
    learns_features: ClassVar[bool] = False
    """Whether the method's product is its embedding, and not better answers."""

    model: Classifier
    """The network that answers, and that `export` writes. `source` is never changed."""

    def __init__(self, name: str, source: Classifier, options: OptionsT, seed: int = 0) -> None:
        self.name, self.source, self.options, self._first_seed = name, source, options, seed
        self.reset()

    @abstractmethod
    def build(self) -> None:
        """Make the parts afresh from `self.source`, passing each one that has state through `keep`."""

    @abstractmethod
    def answer(self, images: Tensor) -> Answer:
        """Predict for uint8 images on the device, changing nothing."""

    @abstractmethod
    def update(self, images: Tensor, answer: Answer) -> int:
        """Learn from an answered batch. Return the number of updates made to the model."""

    def study(self, images: Tensor, labels: list[Label]) -> int:
        """Learn from images that all have a label, if `uses_labels`. Return the number of updates."""
        raise NotImplementedError

    def boundary(self) -> None:  # noqa: B027 (a method overrides only the hooks that it needs)
        """A task has ended: the frames to come show other things."""

    def gap(self) -> None:  # noqa: B027
        """The stream was interrupted: the next frame does not follow from the last."""

    def gauges(self) -> dict[str, float]:
        """Current readings by name. One that has no value yet is left out."""
        return {}

    def collapsed(self) -> bool:
        """Whether the learner's own measurements say that it has lost what it knew. A guard acts on it."""
        return False

    def keep[PartT: Part](self, name: str, part: PartT, *, bulky: bool = False) -> PartT:
        """Include a part in `state_dict` under this name. A `bulky` store of frames is not in `snapshot`."""
        self._parts[name] = part
        if bulky:
            self._bulky.add(name)
        return part

    def rng(self, purpose: str) -> random.Random:
        """Random numbers fixed by the seed, the frames learned from and the purpose: no state to store."""
        return random.Random(f"{self.seed}/{self.frames}/{purpose}")

    @property
    def class_names(self) -> list[str]:
        return self.source.class_names

    @property
    def feature_size(self) -> int:
        """The width of `features`."""
        return self.source.feature_size

    @property
    def embedding_version(self) -> tuple[int, int]:
        """The first number changes when the embedding jumps, and the second when it drifts."""
        return 0, self.version

    def step(self, images: Images, labels: Labels | None = None) -> Output:
        """Predict for uint8 RGB images [N, 3, H, W], then learn. Label-free methods never see `labels`."""
        output, pending = self.infer(images)
        self.learn(pending, labels)
        return output

    def predict(self, images: Images) -> Output:
        """Predict and change nothing."""
        with autograd(False):
            return self._output(self._with_features(self.accept(images)))

    def glance(self, images: Images) -> Output:
        """Predict with one plain pass of the model as it stands, for frames that there is no time for."""
        with autograd(False):
            return self._output(plain_answer(self.model, self.accept(images)))

    def embed(self, images: Images) -> Tensor:
        """The features [N, feature_size] of images, each on its own, from one plain pass."""
        with autograd(False):
            return self.model.quick.embed(self.accept(images))

    def infer(self, images: Images) -> tuple[Output, Pending]:
        """Predict and change nothing. Pass the second result to `learn`, or drop it."""
        with autograd(self.keeps_graph):
            batch = self.accept(images)
            answer = self._with_features(batch)
            return self._output(answer), Pending(batch, answer, self.frames)

    def learn(self, pending: Pending, labels: Labels | None = None) -> None:
        """Learn from an answered batch, and from its labels if the method uses them."""
        if pending.frames != self.frames:
            raise AdapterError("The learner has changed since that batch was answered. Call infer again.")
        known = self._read(labels, len(pending.images))
        with autograd(True):
            self.version += self._update(pending.images, pending.answer)
        self.frames += len(pending.images)
        self._teach(pending.images, known)

    def teach(self, images: Images, labels: Labels) -> int:
        """Learn from labels, whenever they come: ids, names, None or -1. Return the number of updates."""
        batch = self.accept(images)
        return self._teach(batch, self._read(labels, len(batch)))

    def reset(self) -> None:
        """Forget everything: the learner equals a new one."""
        self._parts: dict[str, Part] = {}
        self._bulky: set[str] = set()
        self.seed, self.frames, self.version = self._first_seed, 0, 0
        try:
            with autograd(False):
                self._build()
        except AdapterError as error:
            raise AdapterError(f"The method {self.name!r} does not apply to this model. {error}") from error

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything that can change, as tensors and plain values."""
        return self._copy(without=set())

    def snapshot(self) -> dict[str, Any]:
        """The state less its bulky stores of frames, which `revert` leaves as they are."""
        return self._copy(without=self._bulky)

    def revert(self, snapshot: Mapping[str, Any]) -> None:
        self._load(snapshot, without=self._bulky)

    def is_finite(self) -> bool:
        """Whether all the numbers that a snapshot would hold are finite. It copies nothing."""
        states = [part.state_dict() for name, part in self._parts.items() if name not in self._bulky]
        return all_finite(states)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. A state that does not fit leaves the learner as it was."""
        if state.get("method") != self.name:
            raise AdapterError(f"The state belongs to the method {state.get('method')!r}, not {self.name!r}.")
        before = self.state_dict()
        try:
            self._load(state)
        except (AdapterError, LookupError, RuntimeError, ValueError) as error:
            self._load(before)
            raise AdapterError(f"The state does not fit this model and these options: {error}") from error

    def _copy(self, without: Collection[str]) -> dict[str, Any]:
        with autograd(False):
            parts = {
                name: copy_state(part.state_dict())
                for name, part in self._parts.items()
                if name not in without
            }
        return {
            "method": self.name,
            "seed": self.seed,
            "frames": self.frames,
            "version": self.version,
        } | parts

    def _load(self, state: Mapping[str, Any], without: Collection[str] = ()) -> None:
        with autograd(False):
            for name, part in self._parts.items():
                if name not in without:
                    part.load_state_dict(state[name])
        self.seed, self.frames, self.version = state["seed"], state["frames"], state["version"]

    def _read(self, labels: Labels | None, count: int) -> list[Label | None]:
        if labels is None:
            return []
        check_count(labels, count)
        return read_labels(labels, self.class_names) if self.uses_labels else []

    def _teach(self, images: Tensor, labels: list[Label | None]) -> int:
        known = {row: label for row, label in enumerate(labels) if label is not None}
        if not known:
            return 0
        with autograd(True):
            updates = self.study(images[list(known)], list(known.values()))
        self.version += updates
        return updates

    def _with_features(self, images: Tensor) -> Answer:
        """A method that gives no features has those of its model's first pass."""
        with self.model.features() as found:
            answer = self._answer(images)
        return replace(answer, features=found[0]) if answer.features is None and found else answer

    # A family of methods can wrap the three steps; see BatchLearner.
    def _build(self) -> None:
        self.build()

    def _answer(self, images: Tensor) -> Answer:
        return self.answer(images)

    def _update(self, images: Tensor, answer: Answer) -> int:
        return self.update(images, answer)

    def accept(self, images: Images) -> Tensor:
        """Checked images, on the device and at the model's size."""
        if isinstance(images, np.ndarray):
            shareable = images.flags.writeable and min(images.strides, default=0) >= 0
            images = torch.from_numpy(images if shareable else images.copy("K"))
        if not isinstance(images, Tensor):
            raise AdapterError(f"Images must be a tensor or an array, not {type(images).__name__}.")
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3 or not images.numel():
            raise AdapterError(
                f"Images must be uint8 RGB of shape [N, 3, H, W] with N from 1, not {images.dtype} of shape "
                f"{list(images.shape)}. The learner scales and normalises them itself."
            )
        batch = upload(images, self.source.device, pinned=self.source.execution.graphs)
        return batch if self.source.card.size is None else resized(batch, self.source.card.size)

    def _output(self, answer: Answer) -> Output:
        logits = answer.logits.detach().clone()  # the caller may change it before learn()
        probs, threshold = logits.softmax(1), self.source.card.threshold
        threshold = threshold if logits.shape[1] == 2 else None  # a class may have been added
        classes = logits.argmax(1) if threshold is None else (probs[:, 1] >= threshold).long()
        # A network may fold patches into the batch before its last layer. It then has no embedding.
        whole = answer.features is not None and len(answer.features) == len(logits)
        features = answer.features.detach() if answer.features is not None and whole else None
        return Output(logits, probs, classes, features, answer.smoothed, answer.evidence if whole else None)


def autograd(enabled: bool) -> AbstractContextManager[None]:
    """Set the gradient mode for a block, whichever one the caller is in."""
    return (
        _out_of_inference(enabled) if torch.is_inference_mode_enabled() else torch.set_grad_enabled(enabled)
    )


@contextmanager
def _out_of_inference(enabled: bool) -> Iterator[None]:
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def plain_answer(model: Classifier, images: Tensor) -> Answer:
    """The logits and features of one pass with stored statistics."""
    with model.features() as found:
        return Answer(model.quick(images), features=found[0] if found else None)
