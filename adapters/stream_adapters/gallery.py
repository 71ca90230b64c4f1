"""Named images beside any learner, embedded again as its backbone moves. See docs/embedding.md."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stream_adapters.errors import AdapterError
from stream_adapters.labels import check_count
from stream_adapters.learner import Images, Learner, autograd
from stream_adapters.parts.memory import resized
from stream_adapters.parts.neighbours import cosines, vote
from stream_adapters.parts.values import copy_state

MEGABYTES = 256
CHUNK = 64  # images in one pass
# The default threshold lies this far from the usual cosine within an object toward that between objects.
LENIENCE = 0.4
WITHIN, BETWEEN = 0.85, 0.5  # stand-ins for those, if no object has two images, or there is only one
CLOSEST = 0.95  # Images more alike than this are a burst, and say nothing of how far the object's views vary.
_SAMPLE = 512


def embed_all(learner: Learner[Any], images: Tensor) -> Tensor:
    """The features of any number of images."""
    return torch.cat([learner.embed(chunk) for chunk in images.split(CHUNK)])


class NamedImages:
    """uint8 images with a name and a key each. Keys follow the learner, the stalest first.

    For each frame that the learner has seen, `rate` images are embedded again; all of them are after a jump,
    such as a reset. That depends on counts alone, so a resumed run has the same keys.
    """

    def __init__(self, learner: Learner[Any], *, megabytes: float = MEGABYTES, rate: float = 1) -> None:
        self.learner, self._megabytes, self._rate = learner, megabytes, rate
        self.names: list[str] = []
        self.images = torch.empty(0, 3, 0, 0, dtype=torch.uint8)
        self.keys = torch.empty(0, learner.feature_size, device=learner.source.device)
        self._versions: list[tuple[int, int]] = []
        self._frames = learner.frames
        self._figure: float | None = None  # what a subclass has worked out from the keys

    def __len__(self) -> int:
        return len(self.names)

    def enrol(self, images: Images, names: Sequence[object]) -> None:
        """Add uint8 images [N, 3, H, W], with a name for each. Any number of images may share a name."""
        with autograd(False):
            batch = self.learner.accept(images)
            check_count(names, len(batch))  # type: ignore[arg-type]
            given = names.tolist() if isinstance(names, Tensor) else names
            if any(name is None or not str(name).strip() for name in given):
                raise AdapterError("One of the names is empty. Name every image, or leave it out.")
            if self.names:
                batch = resized(batch, (self.images.shape[2], self.images.shape[3]))
            if (total := len(self) + len(batch)) > (most := self._megabytes * 2**20 / batch[0].numel()):
                raise AdapterError(
                    f"{total:,} images do not fit the limit of {self._megabytes:g} MiB, which holds "
                    f"{int(most):,} of this size. Enrol fewer images of each object."
                )
            keys = embed_all(self.learner, batch).nan_to_num(0, 0, 0)
            self.images = torch.cat([self.images, batch.cpu()]) if self.names else batch.to("cpu", copy=True)
            self.keys = torch.cat([self.keys, keys])
        self.names = [*self.names, *map(str, given)]
        self._versions = self._versions + [self.learner.embedding_version] * len(batch)
        self._figure = None

    def refresh(self, most: int | None = None) -> None:
        """Embed again the images whose keys are out of date: all, or only the `most` stalest."""
        era, version = now = self.learner.embedding_version
        stale = sorted((made, row) for row, made in enumerate(self._versions) if made != now)
        jumped = any(made[0] != era or made[1] > version for made, _ in stale)
        if rows := [row for _, row in (stale if jumped else stale[:most])]:
            with autograd(False):
                keys = embed_all(self.learner, self.images[rows])
                # A learner that has just failed is about to be rolled back.
                self.keys[rows] = keys.where(keys.isfinite().all(1, keepdim=True), self.keys[rows])
            for row in rows:
                self._versions[row] = now
            self._figure = None

    def state_dict(self) -> dict[str, Any]:
        state = {"images": self.images, "keys": self.keys, "names": self.names, "versions": self._versions}
        return dict(copy_state(state), frames=self._frames)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (width := state["keys"].shape[1]) != self.learner.feature_size:
            raise AdapterError(
                f"The saved images have {width} features each, and this model gives "
                f"{self.learner.feature_size}. Use the model that they were enrolled with."
            )
        with autograd(False):
            self.images = state["images"].to("cpu", copy=True)
            self.keys = state["keys"].to(self.learner.source.device, copy=True)
        self.names, self._frames = list(state["names"]), state["frames"]
        self._versions = [(era, version) for era, version in state["versions"]]
        self._figure = None

    def _follow(self, least: int = 0) -> None:
        due = max(least, int(abs(self.learner.frames - self._frames) * self._rate))
        if due:
            self._frames = self.learner.frames
            self.refresh(due)

    def _ids(self) -> Tensor:
        ids = {name: index for index, name in enumerate(dict.fromkeys(self.names))}
        return torch.tensor([ids[name] for name in self.names], device=self.keys.device)


class Matches(NamedTuple):
    """By frame: the name of the nearest enrolled image, or None if it is unknown, and the cosine with it."""

    names: list[str | None]
    similarity: Tensor


class Gallery(NamedImages):
    """Says which enrolled object a frame shows. Without a `threshold`, the enrolled images set one."""

    def __init__(
        self, learner: Learner[Any], *, threshold: float | None = None, megabytes: float = MEGABYTES
    ) -> None:
        if threshold is not None and not -1 <= threshold <= 1:
            raise AdapterError(f"The gallery's threshold is a cosine from -1 to 1, not {threshold}.")
        super().__init__(learner, megabytes=megabytes)
        self._given = threshold

    @property
    def threshold(self) -> float:
        """The similarity below which a frame is unknown."""
        if self._given is not None:
            return self._given
        if self._figure is None:
            within, between = self._usual_cosines()
            self._figure = within - LENIENCE * max(within - between, 0)
        return self._figure

    def match(self, features: Tensor) -> Matches:
        """Name the frames whose `features` the learner has just given. An empty gallery knows none."""
        if not self.names:
            return Matches([None] * len(features), features.new_zeros(len(features)))
        similarity, rows = (column[:, 0] for column in self.nearest(features, 1))
        known = (similarity >= self.threshold).tolist()
        names = [self.names[row] if sure else None for row, sure in zip(rows.tolist(), known, strict=True)]
        return Matches(names, similarity)

    def nearest(self, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The cosines and rows [N, count] of the nearest enrolled images, best first."""
        if features.ndim != 2 or features.shape[1] != self.keys.shape[1]:
            raise AdapterError(
                f"Features must have the shape [N, {self.keys.shape[1]}], not {list(features.shape)}. "
                "Pass the `features` of this gallery's learner."
            )
        self._follow(least=len(features))
        best = cosines(features.to(self.keys), self.keys).topk(min(count, len(self)))
        return best.values.clamp(-1, 1), best.indices

    def _usual_cosines(self) -> tuple[float, float]:
        """The median cosine of an enrolled image with the nearest of its own object, and of another."""
        if not self.names:
            return WITHIN, BETWEEN
        ids, rows = self._ids(), slice(None, None, -(-len(self) // _SAMPLE))
        similarity, own = cosines(self.keys[rows], self.keys), ids[rows, None] == ids
        nearest = torch.stack(
            [similarity.where(mask, -2).amax(1) for mask in (own & (similarity < CLOSEST), ~own)]
        )
        within, between = nearest.where(nearest > -2, torch.nan).nanmedian(1).values.tolist()
        if math.isnan(within):
            within = WITHIN if math.isnan(between) else max(WITHIN, (2 + between) / 3)
        return within, BETWEEN * within if math.isnan(between) else between


class Probe(NamedImages):
    """Labelled images that say how good the embedding is. The learner never learns from them."""

    def __init__(self, learner: Learner[Any], *, megabytes: float = MEGABYTES) -> None:
        super().__init__(learner, megabytes=megabytes, rate=0.25)

    def accuracy(self) -> float | None:
        """The share of images that the others' votes name rightly; None until some name has two images."""
        if abs(self.learner.frames - self._frames) * self._rate >= len(self):
            self._follow()  # all at once: keys of different ages would be scored as a worse embedding
        if self._figure is None and len(set(self.names)) < len(self):
            ids = self._ids()
            similarity = cosines(self.keys, self.keys).fill_diagonal_(-torch.inf)
            right = vote(similarity, ids) == ids
            self._figure = right[ids.bincount()[ids] > 1].float().mean().item()
        return self._figure
