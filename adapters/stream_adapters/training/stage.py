"""A network, its labelled images, and the one loop that trains it."""

import copy
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.gallery import CHUNK
from stream_adapters.incremental.statistics import ClassMeans, cosine_logits
from stream_adapters.models.classifier import Classifier
from stream_adapters.parts.heads import COSINE_SCALE
from stream_adapters.parts.instance_aware import InstanceAware
from stream_adapters.parts.views import random_view

WEIGHT_DECAY = 5e-4
KAPPA, MOMENTUM = 4.0, 0.1  # of NOTE's layers in training


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int = 10
    lr: float = 0.02
    batch: int = 64
    episodes: int = 300
    """For the few-shot methods that train on imitated increments."""
    virtual: int = 40
    """The classes that FACT makes room for."""
    crop: float = 0.7
    mirror: bool = True
    seed: int = 0


class BaseStage:
    """Trains a copy of `source` with a head for `names`, each of which needs an image. See `train`.

    `parts` gathers what a method trains beside the network. Stages with one `cache`, which must have the same
    arguments, train their cosine classifier once between them.
    """

    def __init__(
        self,
        source: Classifier,
        images: Tensor,
        ids: Tensor,
        names: Sequence[str],
        recipe: Recipe,
        advance: Callable[[int], None] = lambda images: None,
        cache: dict[str, Any] | None = None,
    ) -> None:
        self.images, self.ids, self.recipe, self.advance = images, ids.to(source.device), recipe, advance
        self.classes, self.parts, self._cache = (
            len(names),
            dict[str, Tensor](),
            {} if cache is None else cache,
        )
        self._new_head = list(names) != source.class_names
        card = replace(source.card, class_names=tuple(names), aliases={}, threshold=None, parts={})
        self.model = Classifier(_with_head(source, len(names)), card, source.device)

    def take(self, rows: Tensor) -> Tensor:
        return self.images[rows.cpu()].to(self.model.device)

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        return torch.cat([self.model.embed(chunk.to(self.model.device)) for chunk in images.split(CHUNK)])

    def draw(self, classes: Tensor, count: int) -> Tensor:
        """Rows [classes, count] of random images of each. A small class repeats some."""
        members = (classes.to(self.ids)[:, None] == self.ids).float().cpu()
        return members.multinomial(count, replacement=bool(members.sum(1).min() < count))

    def fit(self, loss_of: Callable[[Tensor, Tensor], Tensor], extra: Sequence[Tensor] = ()) -> None:
        """SGD with a cosine schedule on the loss of views and their ids, with BatchNorm in training mode."""
        recipe, net, rng = self.recipe, self.model.net, random.Random(self.recipe.seed)
        batches = math.ceil(len(self.ids) / max(recipe.batch, 4))  # BatchNorm needs two images in each
        weights = [*net.train().requires_grad_(True).parameters(), *extra]
        optimizer = torch.optim.SGD(
            weights, recipe.lr, momentum=0.9, weight_decay=WEIGHT_DECAY, nesterov=True
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs * batches)
        for _ in range(recipe.epochs):
            for rows in torch.tensor(rng.sample(range(len(self.ids)), len(self.ids))).tensor_split(batches):
                views = random_view(self.take(rows), rng, crop=recipe.crop, colour=0, mirror=recipe.mirror)
                if not (loss := loss_of(views, self.ids[rows])).isfinite():
                    raise AdapterError(f"Training diverged at a learning rate of {recipe.lr:g}. Lower it.")
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                self.advance(len(rows))
        net.eval().requires_grad_(False)

    def plain(self) -> None:
        """An ordinary classifier."""
        self._start_head()
        self.fit(lambda views, ids: F.cross_entropy(self.model(views), ids))

    def instance_aware(self) -> None:
        """With NOTE's layers in place of BatchNorm. Their tensors keep BatchNorm's names."""
        self._start_head()
        plain, layer = self.model, partial(InstanceAware, kappa=KAPPA, momentum=MOMENTUM)
        self.model = plain.clone(norm=layer).with_norms()

        def loss_of(views: Tensor, ids: Tensor) -> Tensor:
            logits, observation = self.model.observe(views)
            observation.commit()  # the pass used the batch's statistics, so its gradient needs none of these
            return F.cross_entropy(logits, ids)

        self.fit(loss_of)
        plain.net.load_state_dict(self.model.net.state_dict(), strict=False)
        self.model = plain

    def cosine(self) -> None:
        """The few-shot methods' start: a cosine classifier, whose rows then become the class means."""
        if not self._cache:
            rows = nn.Parameter(self.first_rows())
            self.fit(
                lambda views, ids: F.cross_entropy(cosine_logits(self.model.embed(views), rows), ids), [rows]
            )
            self._cache.update(
                net=copy.deepcopy(self.model.net.state_dict()), features=self.embed(self.images)
            )
        self.model.net.load_state_dict(self._cache["net"])
        self.settle(self._cache["features"])
        torch.manual_seed(self.recipe.seed)  # so that what follows is the same with a cache and without

    def first_rows(self) -> Tensor:
        """Unit rows for a new head: the means of a few images of each class, less their own mean."""
        rows = self.draw(torch.arange(self.classes), 8)
        means = self.embed(self.images[rows.flatten()]).view(*rows.shape, -1).mean(1)
        return F.normalize(means - means.mean(0))

    def settle(self, features: Tensor) -> None:
        """Take the class means of the images' final features, and have the network's own head use them."""
        means = ClassMeans(features.shape[1], features.device)
        means.add(features, self.ids)
        self.features, self.means = features, means.means.float()
        self.parts |= means.state_dict()
        self._set_head(F.normalize(self.means) * COSINE_SCALE / features.norm(dim=1).mean())

    def _start_head(self) -> None:
        if self._new_head:
            self._set_head(0.1 * self.first_rows())

    @torch.no_grad()
    def _set_head(self, rows: Tensor) -> None:
        head: Any = self.model.net.get_submodule(self.model.head)
        area = head.weight[0, 0].numel()
        head.weight.view(*rows.shape, area).copy_(rows[..., None] / area)
        if head.bias is not None:
            head.bias.zero_()


def _with_head(source: Classifier, classes: int) -> nn.Module:
    net = copy.deepcopy(source.net)
    head: Any = net.get_submodule(source.head)
    if len(head.weight) != classes:
        for name, parameter in list(head.named_parameters()):
            setattr(head, name, nn.Parameter(parameter.new_zeros(classes, *parameter.shape[1:])))
        setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", classes)
    return net
