"""The model that settings describe, and how frames are brought to it."""

import hashlib

import torch

from stream_adapters import load_model
from stream_adapters.device import pick_device
from stream_adapters.models.card import card_of
from stream_adapters.models.classifier import SMALL_SIDE, Classifier
from stream_adapters.models.execution import Execution
from stream_engine.errors import UsageError
from stream_engine.settings import ModelSettings
from stream_sources.feed import FeedOptions
from stream_sources.images import Fit
from stream_sources.labels import Classes

MAX_BATCH_BYTES = 1 << 29


def load_classifier(settings: ModelSettings) -> Classifier:
    """On the CPU, whence it travels to whichever device will run it."""
    if not (isinstance(settings.ray, str) and settings.device.startswith("cuda")):  # a cluster has its own
        pick_device(settings.device)
    overrides = {key: getattr(settings, key) for key in ("size", "mean", "std", "class_names", "threshold")}
    if isinstance(settings.model, str):
        net = load_model(settings.model, settings.weights, **overrides)
    elif settings.weights is None and isinstance(settings.model, torch.nn.Module):
        net = settings.model
    else:
        raise UsageError("The model must be a name, with or without weights, or a torch.nn.Module without.")
    card = card_of(net).override(**overrides)
    if missing := [f"--{key}" for key in ("size", "mean", "std") if getattr(card, key) is None]:
        raise UsageError(
            f"The model does not say how it was trained. Give {', '.join(missing)}. "
            "For a model that takes pixels in [0, 1], the mean is 0 and the std 1."
        )
    return Classifier(
        net, card, torch.device("cpu"), Execution(settings.precision, settings.compile, settings.graphs)
    )


def weights_digest(model: Classifier) -> str:
    """Tells models apart by their numbers alone, so that it outlasts a library's renaming of layers."""
    digest = hashlib.sha256(repr((model.card.size, model.card.mean, model.card.std)).encode())
    for tensor in model.net.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def feed_options(
    model: Classifier, video: bool, settings: ModelSettings, max_frames: int | None = None
) -> FeedOptions:
    card = model.card
    assert card.size is not None  # see load_classifier
    crop = {
        "whole": None,
        "crop": card.crop_fraction or 1.0,
        "auto": None if video else card.crop_fraction,
    }
    batch_size = settings.batch_size or (64 if max(card.size) <= SMALL_SIDE else 32)
    if batch_size > (most := MAX_BATCH_BYTES // (3 * card.size[0] * card.size[1])):
        raise UsageError(
            f"A batch may hold {MAX_BATCH_BYTES >> 20} MiB of pixels. Use --batch-size {most} or less."
        )
    fit = Fit(card.size, crop[settings.fit], card.interpolation)
    return FeedOptions(fit, Classes(model.class_names, card.aliases), batch_size, max_frames)
