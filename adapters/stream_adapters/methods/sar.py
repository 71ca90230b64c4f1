"""SAR (Niu et al., "Towards Stable Test-Time Adaptation in Dynamic Wild World", ICLR 2023).

Rule: Tent on confident frames, with the gradient taken at the worst nearby weights, leaving the top layers
alone. When the loss gets suspiciously low, the weights return to the source.

Departures: "suspiciously low" is also relative to where the loss began, since a healthy model with few
classes starts below the published 0.2 and would be reset for ever. A batch with no confident frame takes no
step. A reset also clears the momentum. Small batches are gathered.
"""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from stream_adapters.affine_learner import AffineLearner, AffineOptions
from stream_adapters.learner import Answer
from stream_adapters.options import option
from stream_adapters.parts.anchors import move_toward
from stream_adapters.parts.losses import confident, entropy, margin_option
from stream_adapters.parts.trainer import Optimizer, optimizer_option
from stream_adapters.parts.values import Values

# A ResNet's fourth stage; a ViT's last three blocks and final norm, under timm's and torchvision's names.
_TOP_LAYERS = re.compile(r"(^|\.)(layer4|(blocks\.|encoder_layer_)(9|10|11))\.|^(norm|encoder\.ln)\.")


@dataclass(frozen=True, kw_only=True)
class SarOptions(AffineOptions):
    optimizer: Optimizer = optimizer_option("sgd")
    margin: float = margin_option(0.4)
    radius: float = option(0.05, "Distance to the nearby weights.")
    reset_below: float = option(0.2, "Reset when the mean loss falls below this, and below...")
    reset_share: float = option(0.2, "...this share of its first value; 1e9 is the published rule.")


class Sar(AffineLearner[SarOptions]):
    """Sharpness-aware Tent with resets. Meant for GroupNorm and LayerNorm models."""

    options_type = SarOptions
    replays = True

    def trained_names(self) -> list[str]:
        names = super().trained_names()
        return [name for name in names if not _TOP_LAYERS.search(name)] or names

    def build(self) -> None:
        super().build()
        self.state = self.keep("state", Values(self.source.device, loss=None, first=None))

    def update(self, images: Tensor, answer: Answer) -> int:
        options, state = self.options, self.state
        loss = self._step(images, answer.logits)
        answer.observation.commit()
        if loss is None:
            return 0
        state["first"] = state["first"] or loss
        state.follow("loss", loss)
        if state["loss"] < min(options.reset_below, options.reset_share * state["first"]):
            self.restore()
            state.update(loss=None, first=None)
        return 1

    def _step(self, images: Tensor, logits: Tensor) -> float | None:
        """One sharpness-aware step. Its loss, or None if no frame was confident in both passes."""
        weights, margin = self.model.parameters, self.options.margin
        if not (kept := confident(logits, margin)).any():
            return None
        uphill = self.trainer.gradients(entropy(logits[kept]).mean())
        before = [weight.detach().clone() for weight in weights]
        with torch.no_grad():
            length = torch.nn.utils.get_total_norm(uphill) + 1e-12
            torch._foreach_add_(list(weights), torch._foreach_mul(uphill, self.options.radius / length))
        nearby, _ = self.model.observe(images)
        kept = kept & confident(nearby, margin)
        loss = entropy(nearby[kept]).mean()
        gradients = self.trainer.gradients(loss) if kept.any() else None
        move_toward(weights, before, 1)
        if gradients is None:
            return None
        self.trainer.apply(gradients)
        return loss.item()
