"""Nearest neighbours by cosine similarity."""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS, TEMPERATURE = 100, 0.1
WHITENING_FLOOR = 0.1  # of the mean variance


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    return F.normalize(queries) @ F.normalize(keys).T


def vote(similarity: Tensor, ids: Tensor) -> Tensor:
    """For each row [Q, K], the id that its 100 nearest keys elect, each voting exp(cosine / 0.1)."""
    nearest = similarity.topk(min(NEIGHBOURS, len(ids)))
    weights = torch.zeros_like(similarity).scatter_(1, nearest.indices, (nearest.values / TEMPERATURE).exp())
    return (weights @ F.one_hot(ids).to(weights)).argmax(1)  # a product, as scattered sums vary on a GPU


def whitened(features: Tensor, reference: Tensor) -> Tensor:
    """Features in the space where those of `reference` have no mean, and nearly equal variance every way."""
    mean = reference.mean(0)
    variances, axes = torch.linalg.eigh((reference - mean).double().T.cov())
    floor = WHITENING_FLOOR * variances.mean() + 1e-12
    return torch.mm(features - mean, (axes * (variances + floor).rsqrt()).float())
