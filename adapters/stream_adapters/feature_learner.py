"""The loop that every learner of features shares. See docs/embedding.md."""

import math
import random
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.graphs.cache import Graphs
from stream_adapters.learner import Answer, Images, Learner, Output, autograd, plain_answer
from stream_adapters.options import Options, option
from stream_adapters.parts.anchors import ElasticAnchor
from stream_adapters.parts.augment import generator_from
from stream_adapters.parts.heads import FollowingHead
from stream_adapters.parts.memory import FrameStore
from stream_adapters.parts.objectives import Objective, ObjectiveName, objective_option
from stream_adapters.parts.replay import Replay
from stream_adapters.parts.schedule import spans
from stream_adapters.parts.spread import Spread
from stream_adapters.parts.trainer import RelativeTrainer
from stream_adapters.parts.values import Values
from stream_adapters.parts.views import random_view
from stream_adapters.parts.whitening import Whitening


def relative_lr_option(default: float) -> float:
    return option(default, "Adam's step, as a share of the size of each layer's weights.", high=1)


def head_lr_option(default: float) -> float:
    return option(default, "Adam's step for the layers that only training uses.", high=1)


@dataclass(frozen=True, kw_only=True)
class FeatureOptions(Options):
    lr: float = relative_lr_option(0.0003)
    head_lr: float = head_lr_option(0.0003)
    depth: float = option(
        1.0, "The share of the backbone's layers that learn, from the top.", low=0.01, high=1
    )
    batch: int = option(32, "Frames to gather for an update, and to rehearse in a step.", low=4, high=4096)
    steps: int = option(1, "Gradient steps in an update.", high=1000)
    crop: float = option(0.5, "The least share of an image's area in a view.", low=0.01, high=1)
    colour: float = option(0.0, "Strength of colour changes in views; 1 is Barlow Twins' own.", high=1)
    mirror: bool = option(True, "Mirror half of the views. Turn it off to tell left from right.")
    whiten: bool = option(
        True, "Even out the features by the stream's own covariance, which takes no gradient."
    )


@dataclass(frozen=True, kw_only=True)
class SelfSupervisedOptions(FeatureOptions):
    objective: ObjectiveName = objective_option("barlow")
    width: int = option(1024, "Width of the projector.", low=4, high=16384)
    layers: int = option(2, "Layers of the projector.", low=1, high=4)
    redundancy: float = option(0.002, "Barlow Twins' weight on correlations between dimensions.")


def boundary_option() -> int:
    return option(256, "Updates after which a task ends by itself; with 0, only the caller ends one.")


class FeatureLearner[FeatureOptionsT: FeatureOptions](Learner[FeatureOptionsT]):
    """Trains the backbone on batches of a fixed size. A method supplies `build_parts` and `loss`.

    The features are the trained backbone's, whitened. The classes are the frozen one's, and come to no harm.
    The trained network's own last layer follows its features, which keeps an export a classifier.
    Normalisation layers keep their stored statistics: a batch of video is no sample to take any from.
    """

    learns_features = True
    checks_itself = True
    needs = "a linear last layer"

    memory: Replay | None = None
    anchor: ElasticAnchor | None = None
    boundary_every = 0

    @abstractmethod
    def build_parts(self) -> Sequence[nn.Parameter]:
        """Make the method's own parts. Return their parameters, to be trained with the backbone."""

    @abstractmethod
    def loss(self, images: Tensor, rng: random.Random) -> Tensor:
        """The loss of one step, for the frames that have arrived."""

    def before_steps(self, images: Tensor, rng: random.Random) -> None:
        """Called once for each update."""

    def after_steps(self, images: Tensor, rng: random.Random) -> None:
        """Called once for each update."""

    def end_task(self) -> None:
        """Called at a boundary."""

    def build(self) -> None:
        source, options = self.source, self.options
        head, names = f"{source.head}.weight", source.backbone_names()
        if not names:
            raise AdapterError("It trains the layers before the last, and there are none.")
        if source.card.size is not None:
            source.embed(torch.zeros(2, 3, *source.card.size, device=source.device))
        names = names[-math.ceil(options.depth * len(names)) :]
        self.model = self.keep("model", source.clone(owns=[*names, head]))
        *self.weights, last = self.model.parameters
        self.follower = self.keep("follower", FollowingHead(source.net.get_parameter(head), last))
        last.requires_grad_(False)
        self.spread = self.keep("spread", Spread(source.feature_size, source.device))
        self.whitening = self.keep("whitening", Whitening(source.feature_size, source.device))
        self.state = self.keep("state", Values(source.device, updates=0, in_task=0, loss=None))
        self.gathered = self.keep("gathered", FrameStore(options.batch, source.device))
        heads = self.build_parts()
        trainer = RelativeTrainer(self.weights, options.lr, heads, options.head_lr, source.graphs.enabled)
        self.trainer = self.keep("trainer", trainer)

    def answer(self, images: Tensor) -> Answer:
        frozen, learned = plain_answer(self.source, images), self.model.embed(images)
        return Answer(frozen.logits, features=self.whitening(learned), work=(learned, frozen.features))

    def embed(self, images: Images) -> Tensor:
        features: Tensor = self.whitening(super().embed(images))
        return features

    def glance(self, images: Images) -> Output:
        return self.predict(images)

    def update(self, images: Tensor, answer: Answer) -> int:
        learned, frozen = (features.nan_to_num(0, 0, 0) for features in answer.work)
        self.spread.add(learned, frozen)
        self.follower.add(learned, frozen)
        self.whitening.add(learned)
        return 0 if self.uses_labels else sum(map(self.train, self.gather(images)))

    def gather(self, images: Tensor) -> Iterator[Tensor]:
        """Each batch that these frames complete. The rest wait for more."""
        for span, full in spans(self.gathered.count, len(images), self.options.batch):
            self.gathered.append(images[span])
            if full:
                batch, self.gathered.count = self.gathered.images, 0
                yield batch

    def train(self, images: Tensor) -> int:
        """One update. Return 1, or 0 if every step was refused."""
        state = self.state
        rng = random.Random(f"{self.seed}/{state['updates']}")  # the same however the frames were batched
        self.before_steps(images, rng)
        losses = (self.loss(images, rng) for _ in range(self.options.steps))
        steps = sum(self.trainer.descend(loss, self.anchor, state) for loss in losses)
        self.after_steps(images, rng)
        if changed := bool(steps or not self.options.steps):
            self.follower.refit()
            if self.options.whiten:
                self.whitening.refit()
        state.update(updates=state["updates"] + 1, in_task=state["in_task"] + 1)
        if state["in_task"] == self.boundary_every:
            self.boundary()
        return int(changed)

    def boundary(self) -> None:
        if self.state["in_task"]:
            self.state["in_task"] = 0
            with autograd(False):
                if self.anchor is not None:
                    self.anchor.consolidate()
                self.end_task()

    def view(self, images: Tensor, rng: random.Random) -> Tensor:
        options = self.options
        return random_view(images, rng, crop=options.crop, colour=options.colour, mirror=options.mirror)

    def gauges(self) -> dict[str, float]:
        loss = {} if self.state["loss"] is None else {"loss": float(self.state["loss"])}
        return loss | self.spread.gauges() | ({} if self.memory is None else self.memory.gauges())

    def collapsed(self) -> bool:
        return self.spread.collapsed()


class SelfSupervisedLearner[SelfSupervisedOptionsT: SelfSupervisedOptions](
    FeatureLearner[SelfSupervisedOptionsT]
):
    """A `FeatureLearner` with an `objective` on two views."""

    options_type = SelfSupervisedOptions

    def build_parts(self) -> Sequence[nn.Parameter]:
        options = self.options
        widths = [self.source.feature_size] + [options.width] * options.layers
        objective = Objective(options.objective, widths, options.redundancy, self.generator("objective"))
        self.objective = self.keep("objective", objective.to(self.source.device))
        self._graphs = Graphs(self.source.graphs.enabled, objective)
        return list(objective.parameters())

    def generator(self, purpose: str) -> torch.Generator:
        """For starting weights, which are drawn on the CPU so that every device starts alike."""
        return generator_from(self.rng(purpose), torch.device("cpu"))

    def views(self, images: Tensor, rng: random.Random) -> Tensor:
        """Two views of each image, as one batch: all the first views, then all the second."""
        return self.view(images.repeat(2, 1, 1, 1), rng)

    def projections(self, features: Tensor) -> list[Tensor]:
        """Those of the first views and those of the second."""
        return [self.objective.project(half) for half in features.chunk(2)]

    def compared(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The objective for the features of `views`, and their `projections`."""
        return self._graphs(self._compared, features)

    def _compared(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        projections = self.projections(features)
        return self.objective(*projections), projections

    def rehearse(self, rng: random.Random) -> Tensor:
        """The objective on a batch from the memory, whose keys it renews."""
        assert self.memory is not None
        slots = self.memory.sample(self.options.batch, rng)
        views = self.views(self.memory.frames.images[slots], rng)
        loss, (first, second) = self.compared(self.model.embed(views))
        self.memory.describe(slots, first + second)
        return loss
