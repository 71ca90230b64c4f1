"""Runs a learner once, and keeps what the monitor and the two other estimates of accuracy need.

AETTA is from Lee et al., "AETTA: Label-Free Accuracy Estimation for Test-Time Adaptation", CVPR 2024.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from auto_streams import Stream
from torch import Tensor

from stream_adapters import Learner

STAGES, DROPOUT = ("layer1", "layer2", "layer3"), 0.4
# The paper makes 10 passes over every batch. These sample the same quantity in a twentieth of the time.
PASSES, EVERY = 2, 4


class Record(NamedTuple):
    """Per frame. `aetta` is the estimate for the frame's batch, or NaN if none was made."""

    logits: Tensor
    aetta: Tensor


def aetta(learner: Learner[Any], images: Tensor, classes: Tensor) -> float:
    """One minus the share of answers that dropout changes, which counts for more if few classes come up."""
    with ExitStack() as hooks:
        for net in {learner.source.quick.net, learner.model.quick.net}:
            for stage in map(net.get_submodule, STAGES):
                hooks.enter_context(stage.register_forward_hook(lambda _, __, x: F.dropout(x, DROPOUT)))
        probs = torch.stack([learner.predict(images).probs for _ in range(PASSES)])
    changed, mean = float((probs.argmax(2) != classes).float().mean()), probs.mean((0, 1))
    evenness = max(float(-(mean * (mean + 1e-6).log()).sum()) / math.log(len(mean)), 1e-6)
    return 1 - min(changed / evenness**3, 1 - 1 / len(mean))


def recorded(
    file: Path, make: Callable[[], Learner[Any]], stream: Stream, batch: int, with_aetta: bool
) -> Record:
    """The record in `file`, which is made if there is none."""
    if not file.exists():
        torch.manual_seed(0)
        learner, logits, estimates = make(), [], []
        for number, images in enumerate(stream.batches(batch)):
            output, pending = learner.infer(images)
            due = with_aetta and number % EVERY == 0
            estimates += [aetta(learner, images, output.classes) if due else math.nan] * len(images)
            logits.append(output.logits)
            learner.learn(pending)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save((torch.cat(logits), torch.tensor(estimates)), file)
    return Record(*torch.load(file))
