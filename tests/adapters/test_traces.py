"""Outputs against those of the published code, with the random parts switched off."""

import numpy as np
import pytest
import torch

from stream_adapters import adapt, load_model
from support import RESNET20, SHARED, cifar, needs_shared

COTTA = {"gate": 1, "views": 1, "augment": "flip", "restore": 0, "teacher_momentum": 0.9}
# trace: (method, options, the difference that memory layout alone makes)
TRACES = {
    "frozen": ("frozen", {}, 1e-5),
    "norm": ("norm", {}, 2e-4),
    "tent": ("tent", {}, 1.4e-3),
    "cotta": ("cotta", COTTA | {"optimizer": "nesterov", "lr": 0.01}, 6e-2),
    "note": ("note", {}, 1e-5),
    "rotta": ("rotta", {"augment": "none"}, 1.7e-3),
    "lame": ("lame", {}, 5e-6),
    "eta": ("eata", {"fisher": 0}, 1.1e-2),
    "sar": ("sar", {}, 6e-4),
    "roid": ("roid", {"consistency": False}, 1e-4),
    "tribe": ("tribe", {"augment": "none"}, 5e-4),
}


@needs_shared
@pytest.mark.parametrize("trace", TRACES)
def test_matches_the_published_code(trace):
    method, options, noise = TRACES[trace]
    expected = np.load(SHARED / "reference" / "traces.npz")[trace]
    learner = adapt(load_model("cifar-resnet20", RESNET20), method, **options)
    batches = cifar("gaussian_noise", 512)[: len(expected)].split(64)
    outputs = [learner.step(batch) for batch in batches]
    found = torch.cat([out.probs if trace == "lame" else out.logits for out in outputs])
    if trace == "roid":  # the published prior sums to 1, and ours to the number of classes
        found /= 10
    difference = np.abs(found.numpy() - expected).max()
    print(f"{trace}: largest difference {difference:.1e}")
    assert difference <= max(5 * noise, 1e-3)
