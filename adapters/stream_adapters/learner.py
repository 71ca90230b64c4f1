"""What every learner does: answer a batch, then learn from it."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.models.classifier import Classifier
from stream_adapters.options import Options, OptionsT
from stream_adapters.parts.memory import resized
from stream_adapters.parts.norms import Observation

Images = Tensor | np.ndarray[Any, np.dtype[np.uint8]]


class Part(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> None: ...


PartT = TypeVar("PartT", bound=Part)


@dataclass(frozen=True)
class Output:
    """One row per image, on the learner's device. `classes` is each frame's own answer."""

    logits: Tensor
    probs: Tensor
    classes: Tensor
    features: Tensor | None = None
    smoothed: Tensor | None = None


@dataclass(frozen=True)
class Answer:
    """A method's result for a batch, with whatever its update needs. `logits` may carry a graph."""

    logits: Tensor
    observation: Observation = field(default_factory=Observation)
    features: Tensor | None = None
    smoothed: Tensor | None = None
    work: Any = None


@dataclass(frozen=True)
class Pending:
    """What `learn` needs of an `infer`. It refers to the caller's images and does not copy them."""

    images: Tensor
    answer: Answer
    frames: int


class Learner(ABC, Generic[OptionsT]):
    """A method supplies `build`, `answer` and `update`. Its docstring's first line is its summary."""

    options_type: ClassVar[type[Options]] = Options
    needs: ClassVar[str] = "any model"
    keeps_graph: ClassVar[bool] = False
    """Whether `update` differentiates the pass that `answer` made."""
    exportable: ClassVar[bool] = True
    """Whether `model` alone holds what the method has learned."""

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

    def keep(self, name: str, part: PartT) -> PartT:
        """Include a part in `state_dict` under this name."""
        self._parts[name] = part
        return part

    def rng(self, purpose: str) -> random.Random:
        """Random numbers fixed by the seed, the frames learned from and the purpose: no state to store."""
        return random.Random(f"{self.seed}/{self.frames}/{purpose}")

    @property
    def class_names(self) -> list[str]:
        return self.source.class_names

    def step(self, images: Images, labels: Sequence[int | str] | Tensor | None = None) -> Output:
        """Predict for uint8 RGB images [N, 3, H, W], then learn. Label-free methods never see `labels`."""
        if labels is not None and len(labels) != len(images):
            raise AdapterError(f"There are {len(labels)} labels for {len(images)} images. Give one each.")
        output, pending = self.infer(images)
        self.learn(pending)
        return output

    def predict(self, images: Images) -> Output:
        """Predict and change nothing."""
        with autograd(False):
            return self._output(self._answer(self._accept(images)))

    def glance(self, images: Images) -> Output:
        """Predict with one plain pass of the model as it stands, for frames that there is no time for."""
        with autograd(False):
            return self._output(Answer(self.model(self._accept(images))))

    def infer(self, images: Images) -> tuple[Output, Pending]:
        """Predict and change nothing. Pass the second result to `learn`, or drop it."""
        with autograd(self.keeps_graph):
            batch = self._accept(images)
            answer = self._answer(batch)
            return self._output(answer), Pending(batch, answer, self.frames)

    def learn(self, pending: Pending) -> None:
        if pending.frames != self.frames:
            raise AdapterError("The learner has changed since that batch was answered. Call infer again.")
        with autograd(True):
            self.version += self._update(pending.images, pending.answer)
        self.frames += len(pending.images)

    def reset(self) -> None:
        """Forget everything: the learner equals a new one."""
        self._parts: dict[str, Part] = {}
        self.seed, self.frames, self.version = self._first_seed, 0, 0
        try:
            with autograd(False):
                self._build()
        except AdapterError as error:
            raise AdapterError(f"The method {self.name!r} does not apply to this model. {error}") from error

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything that can change, as tensors and plain values."""
        with autograd(False):
            parts = {name: _snapshot(part.state_dict()) for name, part in self._parts.items()}
        return {
            "method": self.name,
            "seed": self.seed,
            "frames": self.frames,
            "version": self.version,
        } | parts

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

    def _load(self, state: Mapping[str, Any]) -> None:
        with autograd(False):
            for name, part in self._parts.items():
                part.load_state_dict(state[name])
        self.seed, self.frames, self.version = state["seed"], state["frames"], state["version"]

    # A family of methods can wrap the three steps; see BatchLearner.
    def _build(self) -> None:
        self.build()

    def _answer(self, images: Tensor) -> Answer:
        return self.answer(images)

    def _update(self, images: Tensor, answer: Answer) -> int:
        return self.update(images, answer)

    def _accept(self, images: Images) -> Tensor:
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
        batch = images.to(self.source.device, memory_format=torch.channels_last)
        return batch if self.source.card.size is None else resized(batch, self.source.card.size)

    def _output(self, answer: Answer) -> Output:
        logits = answer.logits.detach().clone()  # the caller may change it before learn()
        probs, threshold = logits.softmax(1), self.source.card.threshold
        classes = logits.argmax(1) if threshold is None else (probs[:, 1] >= threshold).long()
        features = None if answer.features is None else answer.features.detach()
        return Output(logits, probs, classes, features, answer.smoothed)


@contextmanager
def autograd(enabled: bool) -> Iterator[None]:
    """Set the gradient mode, whichever one the caller is in."""
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def _snapshot(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _snapshot(value) for key, value in state.items()}
    return state.detach().clone() if isinstance(state, Tensor) else copy.deepcopy(state)
