"""`stream-engine train`."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Annotated

import typer

from stream_engine.cli.arguments import Overwrite, with_settings
from stream_engine.cli.terminal import report, results_only
from stream_engine.errors import UsageError
from stream_engine.settings import ModelSettings, setting

Source = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="A folder with a subfolder for each class, or a labelled table."),
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The weights, as .safetensors.")]


@dataclass(frozen=True, kw_only=True)
class TrainSettings(ModelSettings):
    method: str = setting(
        "plain",
        "What the model is for: plain, note, simplecil, cec, limit, fact, fsll or metafscil.",
        metavar="NAME",
    )
    epochs: int = setting(10, "Passes over the images.", int, "N", bounds=(1, inf))
    lr: float = setting(0.02, "The first learning rate of SGD.", float, "RATE", bounds=(0, 10))
    episodes: int = setting(
        300, "Imitated increments, for cec, limit and metafscil.", int, "N", bounds=(1, inf)
    )
    virtual: int = setting(40, "New classes that fact makes room for.", int, "N", bounds=(1, 10000))
    mirror: bool = setting(
        True, "Mirror half of the views. On by default.", bool, flag="--mirror/--no-mirror"
    )
    seed: int = setting(0, "Seeds the order, the views and the episodes.", int, "N", bounds=(0, 2**32))


@with_settings(
    TrainSettings, without=("ray", "class_names", "threshold", "precision", "compile", "graphs"), ray=False
)
def train(settings: TrainSettings, source: Source, output: Output, overwrite: Overwrite = False) -> None:
    """Train a model on labelled images: plainly, with NOTE's layers, or as a few-shot method's base stage.

    It starts from --model's weights, or from scratch for a cifar-resnet without --weights.
    """
    import torch

    from stream_adapters.device import pick_device
    from stream_adapters.models.cifar_resnet import DEPTHS, CifarResNet
    from stream_adapters.training import models
    from stream_adapters.training.stage import BaseStage, Recipe
    from stream_engine.cli.bench_session import progress_bars
    from stream_engine.examples import read_examples
    from stream_engine.output.disk import check_target, replacing
    from stream_engine.runtime.model import feed_options, load_classifier
    from stream_sources.readers.columns import Columns

    models.check_stage(settings.method)
    if output.suffix.lower() != ".safetensors":
        raise UsageError(f"Cannot write {output}. The name must end in .safetensors.")
    check_target(output, overwrite)
    name = settings.model
    torch.manual_seed(settings.seed)
    if isinstance(name, str) and name in DEPTHS and settings.weights is None:
        usual = {"size": 32, "mean": 0.5, "std": 0.25}
        unset = {key: value for key, value in usual.items() if getattr(settings, key) is None}
        settings = replace(settings, model=CifarResNet(DEPTHS[name]), **unset)  # type: ignore[arg-type]
    with results_only(), progress_bars() as progress:
        model = load_classifier(settings)
        feed = feed_options(model, False, settings)
        examples = read_examples(source, feed.fit, Columns(settings.image_column, settings.label_column))
        names = _in_order(set(examples.names), model.class_names)
        if not 2 <= len(names) < len(examples.names):
            raise UsageError(
                f"{source} has {len(examples.names):,} images in {len(names):,} classes. Training needs two "
                "classes or more, with several images. Label them, or give each class a folder."
            )
        numbers = {label: number for number, label in enumerate(names)}
        ids = torch.tensor([numbers[label] for label in examples.names])
        chosen = {
            key: getattr(settings, key) for key in ("epochs", "lr", "episodes", "virtual", "mirror", "seed")
        }
        advance = partial(progress.advance, progress.add_task("Training", total=settings.epochs * len(ids)))
        model, recipe = model.on(pick_device(settings.device)), Recipe(batch=feed.batch_size, **chosen)
        model = models.train(BaseStage(model, examples.images, ids, names, recipe, advance), settings.method)
        with replacing(output) as path:
            path.write_bytes(models.to_safetensors(model))
    method = "" if settings.method == "plain" else f" --method {settings.method}"
    report(
        f"Trained on {len(ids):,} images of {len(names)} classes. "
        f"Use it with --model {name} --weights {output}{method}."
    )


def _in_order(names: set[str], own: list[str]) -> list[str]:
    """The model's own order if these are its classes. Numbers go by value, so that they stay ids."""
    if names == set(own) and len(names) == len(own):
        return own
    return sorted(names, key=lambda name: (int(name) if name.isdecimal() else inf, name))
