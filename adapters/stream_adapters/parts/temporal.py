"""A class smoothed over time: forward filters of several stickinesses, weighted by how well each predicts."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stream_adapters.device import sent
from stream_adapters.parts.contest import margin

STICKINESS = (0.0, 0.5, 0.8, 0.9, 0.97, 0.99)  # The chance that a frame is bound to the last one's class.
CALM_MARGIN = 2.0  # Logits that lead by more than this on average are overconfident, and are softened
MAX_TEMPERATURE = 2.5  # by up to this factor.
DOUBT = 0.01  # The chance that a frame says nothing about its class.
# With many classes, a faint lean that all frames share passes for a run. So nothing is smoothed unless this
# share of recent frames had the same best class as the frame before.
MIN_REPEATS = 0.15
EVIDENCE_MEMORY, MARGINAL_MEMORY = 100, 500  # frames
BLOCK_FRAMES, BLOCK_SCORES = 64, 4096  # The most that is filtered at once, which keeps the work in cache.

Array = NDArray[Any]
_STAY = np.array(STICKINESS)[:, None]
_MOVE = 1 - _STAY
_RUNNING_SUM = np.tri(BLOCK_FRAMES + 1, BLOCK_FRAMES, -1)  # Faster than `cumsum` down many short columns.
_EVIDENCE_KEPT = np.full((BLOCK_FRAMES, 1), 1 - 1 / EVIDENCE_MEMORY).cumprod(0)


class TemporalFilter(nn.Module):
    """Causal, the same for any batching, and idle on shuffled streams. Its state stays on the CPU.

    Each stickiness runs twice. One run draws new classes from the stream's own class frequencies and only
    scores the stickiness, so that a common class is not taken for a sticky one. The other draws them evenly
    and gives the answer, so that a rare class is not held against a frame.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        even = np.full((len(STICKINESS), classes), 1 / classes)
        start = {"scoring": even, "answering": even, "evidence": np.zeros(len(even)), "marginal": even[0]}
        for name, value in (start | dict.fromkeys(("lead", "repeats", "last", "seen"), np.zeros(()))).items():
            self.register_buffer(name, torch.tensor(value))

    def forget(self) -> None:
        """The next frame is bound to no class. What is known of the stream's stickiness stays."""
        marginal = self.get_buffer("marginal")
        self.scoring = marginal.repeat(len(STICKINESS), 1)
        self.answering = torch.full_like(self.scoring, 1 / len(marginal))

    def forward(self, logits: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The smoothed classes of consecutive frames, and the state to load once they are learned from."""
        scores = logits.cpu().double().nan_to_num(0, 0, 0)
        rows, state = scores.numpy(), {name: buffer.numpy() for name, buffer in self.named_buffers()}
        classes = rows.argmax(1)
        temperatures, rates, smoothed = _pace(state, margin(scores).tolist(), classes.tolist())
        block = min(max(BLOCK_SCORES // rows.shape[1], 1), BLOCK_FRAMES)
        for start in range(0, len(rows), block):
            span = slice(start, start + block)
            frames = np.exp((rows[span] - rows[span].max(1, keepdims=True)) / temperatures[span])
            frames *= (1 - DOUBT) / frames.sum(1, keepdims=True)
            frames += DOUBT / rows.shape[1]
            np.copyto(classes[span], _filter(state, frames, rates[span]), where=smoothed[span])
        learned = {name: torch.from_numpy(np.array(value, np.float64)) for name, value in state.items()}
        return sent(classes, logits.device), learned


def _pace(state: dict[str, Any], leads: list[float], classes: list[int]) -> tuple[Array, Array, Array]:
    """Advance the running numbers. Per frame: temperature, weight in the marginal, whether to smooth."""
    lead, repeats, last, seen = (float(state[name]) for name in ("lead", "repeats", "last", "seen"))
    found = []
    for own_lead, own in zip(leads, classes, strict=True):
        seen = min(seen + 1, MARGINAL_MEMORY)
        memory = min(seen, EVIDENCE_MEMORY)
        lead += (own_lead - lead) / memory
        repeats, last = repeats + ((own == last) - repeats) / memory, own
        found += [min(max(lead / CALM_MARGIN, 1), MAX_TEMPERATURE), 1 / (seen + 10), repeats]
    state.update(lead=lead, repeats=repeats, last=last, seen=seen)
    table = np.array(found).reshape(-1, 3)
    return table[:, :1], table[:, 1:2], table[:, 2] >= MIN_REPEATS


def _filter(state: dict[str, Any], frames: Array, rates: Array) -> Array:
    """Advance the filters over frames' class probabilities, and give the class believed after each."""
    count, classes = frames.shape
    marginals = _decayed(state["marginal"], (1 - rates).cumprod(0), rates * frames)
    # Indexed by frame, run (scoring, answering), stickiness and class.
    runs, fresh = np.empty((2, count, 2, len(STICKINESS), classes))
    frames = frames[:, None]
    np.multiply(_STAY, frames / marginals[:-1, None], out=runs[:, 0])
    np.multiply(_STAY, frames, out=runs[:, 1])
    np.multiply(_MOVE, frames, out=fresh[:, 0])
    np.multiply(_MOVE / classes, frames, out=fresh[:, 1])
    likelihoods = np.empty((count, 2, len(STICKINESS), 1))
    before = np.array((state["scoring"], state["answering"]))
    # The only part that must go frame by frame. It turns each frame's gains into its beliefs.
    for run, drawn, likelihood in zip(runs, fresh, likelihoods, strict=True):
        run *= before
        run += drawn
        run /= np.add.reduce(run, 2, out=likelihood, keepdims=True)
        before = run
    evidence = _decayed(state["evidence"], _EVIDENCE_KEPT[:count], np.log(likelihoods[:, 0, :, 0]))[1:]
    state.update(scoring=before[0], answering=before[1], evidence=evidence[-1], marginal=marginals[-1])
    weights = np.exp(evidence - evidence.max(1, keepdims=True))
    believed: Array = (weights[:, None] @ runs[:, 1])[:, 0].argmax(1)
    return believed


def _decayed(start: Array, kept: Array, added: Array) -> Array:
    """`start`, then each `y = decay * y + added` after it, where `kept` is the decays' running product."""
    values: Array = _RUNNING_SUM[: len(kept) + 1, : len(kept)].dot(added / kept)
    values += start
    values[1:] *= kept
    return values
