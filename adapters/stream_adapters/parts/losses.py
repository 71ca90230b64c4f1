"""Objectives on logits. Each returns one value per image."""

from torch import Tensor


def cross_entropy(target_logits: Tensor, logits: Tensor) -> Tensor:
    return -(target_logits.softmax(1) * logits.log_softmax(1)).sum(1)


def symmetric_cross_entropy(a: Tensor, b: Tensor) -> Tensor:
    return (cross_entropy(a, b) + cross_entropy(b, a)) / 2


def entropy(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits)
