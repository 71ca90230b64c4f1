"""A wrapper that lets any label-free learner be taught new classes by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stream_adapters.class_list import ClassList, spread_out
from stream_adapters.errors import AdapterError, nearest
from stream_adapters.gallery import CHUNK, embed_all
from stream_adapters.labels import Label, Labels
from stream_adapters.learner import Answer, Images, Learner, Output, Pending, autograd
from stream_adapters.parts.values import Values
from stream_adapters.teaching.examples import TaughtImages, digests_of
from stream_adapters.teaching.templates import Templates, own_templates, standardised

RECENT, CORRECTIONS = 512, 256  # frames whose features are kept
CALIBRATE_EVERY = 32  # frames
SCALE = 20  # logits for each unit of correlation
SAME_FRAME = 0.99  # a correlation
AT_RISK = 0.1  # A frame that a taught class missed by less than this might have been claimed.


class Teachable(Learner[Any]):
    """Answers as `learner` does, with a further column for each class that it has been taught."""

    uses_labels = adds_classes = True
    exportable = False

    def __init__(self, learner: Learner[Any]) -> None:
        if learner.uses_labels:
            raise AdapterError(
                f"The method {learner.name!r} has its own use for labels, so it cannot be taught classes as "
                "well. Choose a label-free one, such as auto."
            )
        self.learner, self._wrapped = learner, False
        vars(self).update(learns_features=learner.learns_features)
        super().__init__(learner.name, learner.source, learner.options, learner.seed)
        self.frames, self.version = learner.frames, learner.version

    @staticmethod
    def own(pending: Pending) -> Output:
        """What the wrapped learner answered for a batch: the model's own classes alone."""
        output: Output = pending.answer.work[0]
        return output

    @property
    def class_names(self) -> list[str]:
        return self._classes.names

    @property
    def taught(self) -> dict[str, int]:
        """The number of examples of each class that can be answered, in the order of their ids."""
        counts = Counter(self._images.names)
        return {name: counts[name] for name in self._classes.added if counts[name]}

    @property
    def feature_size(self) -> int:
        return self.learner.feature_size

    @property
    def embedding_version(self) -> tuple[int, int]:
        return self.learner.embedding_version

    def examples(self) -> tuple[Tensor, list[str]]:
        """The uint8 images that are kept, and their names. Teach them to another learner to move classes."""
        return _in_order(self._images.state_dict(), self._classes.added)

    def forget(self, name: str) -> None:
        """Never answer this class again, unless it is taught anew. Its column stays, so that ids hold."""
        if name not in self.taught:
            raise AdapterError(
                f"No class {name!r} has been taught.{nearest(name, self.taught)} "
                f"The taught classes: {', '.join(self.taught) or 'none'}."
            )
        with autograd(False):
            self._images.drop({row for row, owner in enumerate(self._images.names) if owner == name})
            self._calibrate()
        self.version += 1

    def build(self) -> None:
        if self._wrapped:
            self.learner.reset()
        self._wrapped = True
        self.model = self.keep("learner", self.learner).model
        self._own = own_templates(self.source)
        self._start()

    def answer(self, images: Tensor) -> Answer:
        output, pending = self.learner.infer(images)
        return Answer(output.logits, work=(output, pending))

    def predict(self, images: Images) -> Output:
        return self._extended(self.learner.predict(images))

    def glance(self, images: Images) -> Output:
        return self._extended(self.learner.glance(images))

    def embed(self, images: Images) -> Tensor:
        return self.learner.embed(images)

    def update(self, images: Tensor, answer: Answer) -> int:
        (output, pending), before, era = answer.work, self.learner.version, self.embedding_version[0]
        self.learner.learn(pending)
        self.model, state = self.learner.model, self._state
        with autograd(False):
            state["adapts"] |= output.evidence is not None
            if (features := _evidence(output)) is not None:
                state["recent"] = torch.cat([state["recent"], features.nan_to_num(0, 0, 0)])[-RECENT:]
            jumped = era != self.embedding_version[0]
            if jumped and self.learns_features:
                state["recent"] = state["recent"][:0]
            self._images.follow()
            if jumped or self.frames % CALIBRATE_EVERY + len(images) >= CALIBRATE_EVERY:
                self._calibrate()
        return self.learner.version - before

    def learn(self, pending: Pending, labels: Labels | None = None) -> None:
        known = self._read(labels, len(pending.images))
        super().learn(pending)
        if rows := [row for row, label in enumerate(known) if label is not None]:
            features, named = _evidence(self.own(pending)), [label for label in known if label is not None]
            self.version += self._take(
                pending.images[rows], named, None if features is None else features[rows]
            )

    def study(self, images: Tensor, labels: list[Label]) -> int:
        return self._take(images, labels, None)

    def boundary(self) -> None:
        self.learner.boundary()

    def gap(self) -> None:
        self.learner.gap()

    def gauges(self) -> dict[str, float]:
        own = {"taught_classes": float(len(self.taught)), "taught_examples": float(len(self._images))}
        return self.learner.gauges() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also takes the state of the wrapped learner alone, and then has been taught nothing."""
        if "taught" in state:
            super().load_state_dict(state)
        else:
            self.learner.load_state_dict(state)
            self.seed, self.frames, self.version = state["seed"], state["frames"], state["version"]
            with autograd(False):
                self._start()

    def _start(self) -> None:
        self._classes = self.keep("classes", ClassList(self.source.class_names))
        self._images = self.keep("taught", TaughtImages(self.learner), bulky=True)
        none = self._images.keys
        values = Values(self.source.device, recent=none, corrections=none, thresholds=None, adapts=False)
        self._state = self.keep("teaching", values)

    def _read(self, labels: Labels | None, count: int) -> list[Label | None]:
        self._classes.check(known := super()._read(labels, count))
        return known

    def _with_features(self, images: Tensor) -> Answer:
        return self.answer(images)

    def _output(self, answer: Answer) -> Output:
        return self._extended(answer.work[0])

    def _extended(self, output: Output) -> Output:
        if not self._classes.added:
            return output
        own, scores, ids = self.source.num_classes, output.logits, self._taught_ids()
        with autograd(False):
            if ids and (features := _evidence(output)) is not None:
                scores = torch.cat([scores, scores.amax(1, keepdim=True) + SCALE * self._lead(features)], 1)
            logits = spread_out(scores, [*range(own), *ids][: scores.shape[1]], len(self.class_names))
            best = logits.argmax(1)
            smoothed = None if output.smoothed is None else best.where(best >= own, output.smoothed)
            classes = best.where(best >= own, output.classes)
            return replace(output, logits=logits, probs=logits.softmax(1), classes=classes, smoothed=smoothed)

    def _lead(self, features: Tensor) -> Tensor:
        """[N, taught]: above 0 where a class takes the frame. The likest class's threshold holds for all."""
        features, templates = standardised(features), self._templates()
        likeness = templates.likeness(features)
        needed: Tensor = templates.rival(features) + self._state["thresholds"][likeness.argmax(1), None]
        return likeness - needed

    def _take(self, images: Tensor, labels: Sequence[Label], features: Tensor | None) -> int:
        """Keep the examples of new classes, and the frames of own ones that a taught class might claim."""
        own, known, stored = self.source.num_classes, self.class_names, self._images
        names = [
            label if isinstance(label, str) else known[label] if label >= own else None for label in labels
        ]
        if not (any(names) or len(stored)):
            return 0
        with autograd(False):
            stored.check_room(images, {name for name in names if name})
            digests, held = digests_of(images), dict(zip(stored.digests, stored.names, strict=True))
            last = {digest: row for row, digest in enumerate(digests)}
            rows = [row for digest, row in last.items() if digest not in held or held[digest] != names[row]]
            if not rows:
                return 0
            images, names, digests = images[rows], [names[r] for r in rows], [digests[r] for r in rows]
            features = self._seen(images, None in names) if features is None else features[rows]
            count = len(stored)
            stored.drop({row for row, digest in enumerate(stored.digests) if digest in digests})
            changed = len(stored) < count
            if new := [row for row, name in enumerate(names) if name]:
                given, seen = [name for name in names if name], None if features is None else features[new]
                stored.add(images[new], given, [digests[row] for row in new], seen)
                self._classes.ids(given)
                wrong = self._state["corrections"]
                self._state["corrections"] = wrong[(wrong @ standardised(stored.seen).T).amax(1) < SAME_FRAME]
            if changed or new:
                self._calibrate()
            if features is not None and len(stored):
                changed |= self._correct(features[[row for row, name in enumerate(names) if not name]])
        return int(changed or bool(new))

    def _seen(self, images: Tensor, needed: bool) -> Tensor | None:
        """The features that these images would be answered with; None if they are the plain ones."""
        if self._state["adapts"]:
            found = [self.learner.predict(chunk).evidence for chunk in images.split(CHUNK)]
            if len(whole := [part for part in found if part is not None]) == len(found):
                return torch.cat(whole)
        return embed_all(self.learner, images) if needed else None

    def _correct(self, features: Tensor) -> bool:
        at_risk = standardised(features[self._lead(features).amax(1) > -AT_RISK])
        self._state["corrections"] = torch.cat([self._state["corrections"], at_risk])[-CORRECTIONS:]
        return bool(len(at_risk))

    def _calibrate(self) -> None:
        state = self._state
        state["thresholds"] = (
            self._templates().thresholds(standardised(state["recent"])) if self.taught else None
        )

    def _taught_ids(self) -> list[int]:
        return self._classes.ids(list(self.taught))

    def _templates(self) -> Templates:
        stored, device = self._images, self.source.device
        owners = torch.tensor(self._classes.ids(stored.names), device=device)
        members = (torch.tensor(self._taught_ids(), device=device)[:, None] == owners).float()
        keys = [stored.keys] if self.learns_features else [stored.keys, stored.seen]
        return Templates(self._own, self._state["corrections"], list(map(standardised, keys)), members)


def taught_examples(state: Mapping[str, Any]) -> tuple[Tensor, list[str]] | None:
    """`Teachable.examples` from any learner's `state_dict`, without its model. None if there are none."""
    if "taught" not in state or not state["taught"]["names"]:
        return None
    return _in_order(state["taught"], state["classes"]["added"])


def usefulness(output: Output) -> Tensor:
    """From 0 to 1, what a name for each frame would tell: much where no class is sure, or two are close."""
    best, second = output.probs.topk(2).values.unbind(1)
    return (1 - best + second).nan_to_num(0).clamp(0, 1)


def _evidence(output: Output) -> Tensor | None:
    return output.features if output.evidence is None else output.evidence


def _in_order(stored: Mapping[str, Any], classes: list[str]) -> tuple[Tensor, list[str]]:
    names = stored["names"]
    rows = sorted(range(len(names)), key=lambda row: classes.index(names[row]))
    return stored["images"][rows], [names[row] for row in rows]
