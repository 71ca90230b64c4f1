"""Objectives on logits. Each gives one value per image."""

import math

from torch import Tensor

from stream_adapters.options import option


def cross_entropy(target_logits: Tensor, logits: Tensor) -> Tensor:
    return -(target_logits.softmax(1) * logits.log_softmax(1)).sum(1)


def symmetric_cross_entropy(a: Tensor, b: Tensor) -> Tensor:
    return (cross_entropy(a, b) + cross_entropy(b, a)) / 2


def entropy(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits)


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """Like entropy, but its gradient does not vanish for confident predictions."""
    probs = logits.softmax(1).clamp_max(0.99)
    return -(probs * (probs / (1 - probs) + 1e-5).log()).sum(1)


def margin_option(default: float, cifar100: float | None = None, imagenet: float | None = None) -> float:
    help = "Learn from frames whose entropy is below this share of the largest; eased below ten classes."
    return option(default, help, cifar100=cifar100, imagenet=imagenet, high=1)


def confident(logits: Tensor, margin: float) -> Tensor:
    """Which frames have an entropy below `margin` times the largest possible.

    With few classes that is a demanding test: 0.4 asks for a probability of 0.92 of two classes, but only
    0.7 of a thousand. Below ten classes, the bound therefore stays at ten's, up to 0.8 of the largest.
    """
    classes = logits.shape[1]
    bound = max(margin * math.log(classes), min(margin * math.log(10), 0.8 * math.log(classes)))
    return entropy(logits.detach()) < bound
