"""The CIFAR ResNets of He et al. (2016), with parameter-free shortcuts."""

import torch.nn.functional as F
from torch import Tensor, nn

DEPTHS = {f"cifar-resnet{depth}": depth for depth in (20, 32, 44, 56)}
CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class Block(nn.Module):
    def __init__(self, width_in: int, width: int) -> None:
        super().__init__()
        self.padding = (width - width_in) // 2
        self.conv1 = nn.Conv2d(width_in, width, 3, stride=2 if self.padding else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.padding:
            # Pooling, unlike slicing and mean(), keeps the gradient channels-last.
            x = F.pad(F.avg_pool2d(x, 1, 2), (0, 0, 0, 0, self.padding, self.padding))
        return y.add_(x).relu_()


class CifarResNet(nn.Module):
    def __init__(self, depth: int = 20, num_classes: int = 10) -> None:
        super().__init__()

        def stage(width_in: int, width: int) -> nn.Sequential:
            rest = (Block(width, width) for _ in range((depth - 2) // 6 - 1))
            return nn.Sequential(Block(width_in, width), *rest)

        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu_())))
        logits: Tensor = self.linear(F.avg_pool2d(x, x.shape[2:]).flatten(1))
        return logits
