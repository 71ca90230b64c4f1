"""The bookkeeping that the frame memories share."""

import random
from collections import Counter

import pytest
import torch

from stream_adapters.parts.memory import ClassSlots, FrameStore
from support import frames


def test_class_slots_agree_with_counting_afresh():
    rng, held, classes = random.Random(0), ClassSlots(), []
    for _ in range(500):
        slot, predicted = min(rng.randrange(12), len(classes)), rng.randrange(5)
        held.assign(slot, predicted)
        classes[slot : slot + 1] = [predicted]
        counts = Counter(classes)
        assert held.classes == classes and held.most == max(counts.values())
        assert held.of(predicted) == [i for i, stored in enumerate(classes) if stored == predicted]
        assert held.of_largest() == [i for i, stored in enumerate(classes) if counts[stored] == held.most]


def test_the_store_takes_runs_and_scattered_slots():
    store, images = FrameStore(4, torch.device("cpu")), frames(8)
    store.append(images[:3])
    store.put_chosen([2, 0, None, 2, 3], images[3:])
    store.put_chosen([None], images[:1])
    assert torch.equal(store.images, images[[4, 1, 6, 7]])
    with pytest.raises(IndexError, match="no slot 4"):
        store.append(images[:1])
