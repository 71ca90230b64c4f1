"""Three methods in a few lines of torch on the unmodified network, as a baseline for gpu.py."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

PLAIN_LOOPS = ("frozen", "norm", "tent")


def plain_loop(
    name: str, net: nn.Module, device: torch.device, mean: Sequence[float], std: Sequence[float]
) -> Callable[[Tensor], Tensor]:
    """A function from uint8 images on the host to their classes."""
    net = copy.deepcopy(net).to(device).eval().requires_grad_(False)
    centre, spread = torch.tensor([mean, std], device=device)[..., None, None]
    norms = nn.ModuleList(layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d))
    norms.train(name != "frozen").requires_grad_(name == "tent")
    if len([*net.parameters()][-1]) > 100:  # Tent's ImageNet settings
        optimizer: torch.optim.Optimizer = torch.optim.SGD(norms.parameters(), 2.5e-4, 0.9, nesterov=True)
    else:
        optimizer = torch.optim.Adam(norms.parameters(), 1e-3)

    def step(images: Tensor) -> Tensor:
        logits: Tensor = net((images.to(device).contiguous() / 255 - centre) / spread)
        if name == "tent":
            torch.autograd.backward(-(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean())
            optimizer.step()
            optimizer.zero_grad()
        return logits.argmax(1)

    return step
