"""A class smoothed over time: forward filters of several stickinesses, weighted by how well each predicts."""

import numpy as np
import torch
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
        names, buffers = zip(*self.named_buffers(), strict=True)
        scoring, answering, evidence, marginal, lead, repeats, last, seen = (b.numpy() for b in buffers)
        even, stay = 1 / len(marginal), np.array(STICKINESS)[:, None]
        move = 1 - stay
        classes = []
        # A recurrence over a few numbers per frame, in NumPy and off the device.
        behind = (scores - scores.amax(1, keepdim=True)).numpy()
        for row, row_lead in zip(behind, margin(scores).tolist(), strict=True):
            seen = min(seen + 1, MARGINAL_MEMORY)
            lead = lead + (row_lead - lead) / min(seen, EVIDENCE_MEMORY)
            own = row.argmax()
            repeats, last = repeats + (float(own == last) - repeats) / min(seen, EVIDENCE_MEMORY), own
            frame = np.exp(row / min(max(lead / CALM_MARGIN, 1), MAX_TEMPERATURE))
            frame = frame * ((1 - DOUBT) / frame.sum()) + DOUBT * even
            scoring = (stay * scoring / marginal + move) * frame
            likelihood = scoring.sum(1)
            scoring /= likelihood[:, None]
            answering = (stay * answering + move * even) * frame
            answering /= answering.sum(1, keepdims=True)
            evidence = evidence * (1 - 1 / EVIDENCE_MEMORY) + np.log(likelihood)
            marginal = marginal + (frame - marginal) / (seen + 10)
            belief = np.exp(evidence - evidence.max()) @ answering
            classes.append(belief.argmax() if repeats >= MIN_REPEATS else own)
        values = scoring, answering, evidence, marginal, lead, repeats, last, seen
        state = (torch.tensor(value, dtype=torch.float64) for value in values)
        return sent(classes, logits.device), dict(zip(names, state, strict=True))
