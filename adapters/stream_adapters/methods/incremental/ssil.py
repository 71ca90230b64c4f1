"""SSIL (Lechat et al., "Semi-Supervised Class Incremental Learning", 2021).

Rule: an adversarial autoencoder, whose encoder gives a softmax over clusters and a style. Every frame,
labelled or not, is reconstructed from the two, while critics push the softmax toward one-hot and the style
toward a Gaussian. A new class takes the free cluster that answers it most, and is then trained by
cross-entropy with a rehearsal memory.

Departures: as finetune. The encoder is the given model's backbone, and the decoder a small MLP that draws a
thumbnail. The encoder's losses are summed into one step. It reconstructs a frame from a random view.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.gallery import embed_all
from stream_adapters.incremental.trained import IMPRINT, RehearsalOptions, TrainedLearner
from stream_adapters.labels import Label
from stream_adapters.learner import Answer
from stream_adapters.models.pixels import unit_range
from stream_adapters.options import option
from stream_adapters.parts.augment import generator_from
from stream_adapters.parts.memory import FrameStore
from stream_adapters.parts.objectives import mlp
from stream_adapters.parts.replay import Reservoir
from stream_adapters.parts.schedule import spans
from stream_adapters.parts.trainer import RelativeTrainer
from stream_adapters.parts.values import Values

STYLE, HIDDEN, SIDE = 8, 128, 14


@dataclass(frozen=True, kw_only=True)
class SsilOptions(RehearsalOptions):
    clusters: int = option(
        32, "The most classes that can be learned.", cifar100=128, imagenet=128, low=2, high=4096
    )
    reconstruction: float = option(10.0, "Weight of the mean squared error of the thumbnail.")
    adversarial: float = option(1.0, "Weight of fooling the critics.")


class Ssil(TrainedLearner[SsilOptions]):
    """An adversarial autoencoder that learns from unlabelled frames as well as from labels."""

    options_type = SsilOptions
    learns_unlabelled = True

    def build_method(self) -> Sequence[nn.Parameter]:
        options, device = self.options, self.source.device
        generator = generator_from(self.rng("weights"), torch.device("cpu"))

        def network(*widths: int) -> nn.Module:
            """A critic must not see batch statistics, which would give away the kind of batch."""
            layers = (layer for layer in mlp(widths, generator) if not isinstance(layer, nn.BatchNorm1d))
            return nn.Sequential(*layers).to(device)

        code = options.clusters + STYLE
        self.encoder = self.keep("encoder", network(self.feature_size, code))
        self.decoder = self.keep("decoder", network(code, HIDDEN, 3 * SIDE**2))
        critics = nn.ModuleList(network(width, HIDDEN, 1) for width in (options.clusters, STYLE))
        self.critics = self.keep("critics", critics)
        self.judging = self.keep(
            "judging", RelativeTrainer([], 0, list(critics.parameters()), options.head_lr)
        )
        self.assigned = self.keep("assigned", Values(device, clusters=[]))
        self.memory = self.keep("memory", Reservoir(options.memory, options.megabytes, device), bulky=True)
        self.gathered = self.keep("gathered", FrameStore(options.batch, device))
        return list(itertools.chain(self.encoder.parameters(), self.decoder.parameters()))

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The clusters' logits, and the style."""
        code = self.encoder(F.layer_norm(features, features.shape[1:]))
        return code[:, :-STYLE], code[:, -STYLE:]

    def scores(self, features: Tensor) -> Tensor:
        return self.encode(features)[0][:, self.assigned["clusters"]]

    def loss(self, views: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        return F.cross_entropy(self.encode(features)[0], rows.new_tensor(self.assigned["clusters"])[rows])

    def study(self, images: Tensor, labels: list[Label]) -> int:
        if (needed := len({*self.tasks["ids"], *labels})) > self.options.clusters:
            raise AdapterError(
                f"These labels make {needed} classes, and ssil has {self.options.clusters} clusters. "
                "Start it again with a larger value of the option clusters."
            )
        return super().study(images, labels)

    @torch.no_grad()
    def grow(self, images: Tensor, rows: Tensor) -> None:
        for row in range(len(self.assigned["clusters"]), self.rows):
            response = self.encode(embed_all(self, images[rows == row][: 4 * IMPRINT]))[0].softmax(1).mean(0)
            response[self.assigned["clusters"]] = -1
            self.assigned["clusters"] = [*self.assigned["clusters"], int(response.nan_to_num(0).argmax())]

    def update(self, images: Tensor, answer: Answer) -> int:
        updates = 0
        for span, full in spans(self.gathered.count, len(images), self.options.batch):
            self.gathered.append(images[span])
            if full:
                batch, self.gathered.count = self.gathered.images, 0
                updates += self._autoencode(batch)
        return updates

    def _autoencode(self, images: Tensor) -> bool:
        options, rng = self.options, self.fresh_rng()
        logits, style = self.encode(self.features(self.view(images, rng)))
        codes = logits.softmax(1), style
        generator = generator_from(rng, torch.device("cpu"))
        one_hot = F.one_hot(
            torch.randint(options.clusters, (len(images),), generator=generator), options.clusters
        )
        priors = one_hot.to(style), torch.randn(style.shape, generator=generator).to(style)
        judged = self._doubt(priors, 1) + self._doubt([code.detach() for code in codes], -1)
        self.judging.descend(judged)
        thumbnails = F.adaptive_avg_pool2d(unit_range(images), SIDE).flatten(1)
        loss = options.reconstruction * F.mse_loss(self.decoder(torch.cat(codes, 1)), thumbnails)
        loss = loss + options.adversarial * self._doubt(codes, 1)
        if self.memory:
            past, rows = self.rehearsed(rng)
            loss = loss + self.loss(views := self.view(past, rng), self.features(views), rows)
        return self.descend(loss)

    def _doubt(self, codes: Sequence[Tensor], sign: int) -> Tensor:
        """The critics' loss, if these are draws from the priors (1) or the encoder's (-1)."""
        verdicts = [critic(code) for critic, code in zip(self.critics, codes, strict=True)]
        return F.softplus(-sign * torch.cat(verdicts, 1)).mean(0).sum()
