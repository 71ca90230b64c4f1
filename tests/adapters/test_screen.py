"""The screen's short cut through a few rows never changes its answer."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stream_adapters.parts import screen

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
specks = st.tuples(
    st.integers(0, 4), st.integers(0, 2), st.integers(0, 19), st.sampled_from([1, 2, 6, 7, 200])
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    levels=st.lists(st.sampled_from([0, 1, 2, 55]), min_size=5, max_size=5),
    specks=st.lists(specks, max_size=4),
    count=st.integers(1, 4),
    first=st.booleans(),
    layout=st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_blank_and_repeated_frames_are_those_of_the_definition(levels, specks, count, first, layout):
    values = torch.tensor(levels).view(5, 1, 1, 1).repeat(1, 3, 20, 2)
    for frame, channel, row, rise in specks:
        values[frame, channel, row, 1] = levels[frame] + rise
    values = values[: count + 1]
    frames = values.to(DEVICE, torch.uint8, memory_format=layout)
    blank = [all(plane.max() - plane.min() <= screen.BLANK_RANGE for plane in each) for each in values[1:]]
    repeats = [bool(change.abs().max() <= screen.FROZEN_CHANGE) for change in values.diff(dim=0)]
    repeats[0] &= not first
    assert screen.blank(frames[1:]).tolist() == blank
    assert screen.frozen(frames[1:], None if first else frames[0]).tolist() == repeats
