"""From labelled images to a model for a method, and to its file."""

from collections.abc import Callable
from dataclasses import replace

import torch
from safetensors.torch import save

from stream_adapters.errors import AdapterError, nearest
from stream_adapters.learner import autograd
from stream_adapters.methods.incremental import cec, fact, limit, metafscil
from stream_adapters.models.classifier import Classifier
from stream_adapters.models.weights import METADATA_KEY, PARTS_PREFIX
from stream_adapters.training.stage import BaseStage

FEW_SHOT: dict[str, Callable[[BaseStage], None]] = {
    "cec": cec.base_stage,
    "limit": limit.base_stage,
    "fact": fact.base_stage,
    "fsll": BaseStage.cosine,
    "metafscil": metafscil.base_stage,
}
STAGES = {
    "plain": BaseStage.plain,
    "note": BaseStage.instance_aware,
    "simplecil": BaseStage.cosine,
} | FEW_SHOT


def check_stage(method: str) -> None:
    if method not in STAGES:
        raise AdapterError(
            f"There is no training for {method!r}.{nearest(method, STAGES)} Choose from {', '.join(STAGES)}; "
            "any other method takes a plain model."
        )


def train(stage: BaseStage, method: str) -> Classifier:
    """The stage's model, trained as the method needs."""
    check_stage(method)
    device = stage.model.device
    with autograd(True), torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(stage.recipe.seed)
        STAGES[method](stage)
    parts = {name: tensor.detach().cpu() for name, tensor in stage.parts.items()}
    stage.model.card = replace(stage.model.card, parts=parts)
    return stage.model


def to_safetensors(model: Classifier) -> bytes:
    parts = {PARTS_PREFIX + name: tensor for name, tensor in model.card.parts.items()}
    tensors = {
        name: value.cpu().contiguous().clone() for name, value in (model.net.state_dict() | parts).items()
    }
    return save(tensors, {METADATA_KEY: model.card.to_json()})
