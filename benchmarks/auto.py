"""The figures in docs/auto.md. Errors are in %.

python benchmarks/auto.py SHARED SECTION [NAME...]
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import auto_streams as streams
import numpy as np
import torch
from auto_streams import Array, Stream
from torch import nn

from stream_adapters import Learner, adapt, load_model
from stream_adapters.guard import Guard
from stream_adapters.parts.restoration import NATURAL, spectrum

PAIRS = ((0, 8), (4, 7), (9, 1), (6, 2), (5, 3))  # good, defect
SHIFTS = ("gaussian_noise", "defocus_blur", "contrast")
PHOTO_SHIFTS = ("gaussian_noise:3", "defocus_blur:3", "fog:3", "pixelate:4")
HELD_OUT_PHOTOS = 384  # The photographs before this one served to choose settings.


class Answers(NamedTuple):
    frozen: Array
    own: Array
    smoothed: Array


def play(learner: Learner[Any], stream: Stream, batch: int = 64) -> Array:
    return torch.cat([learner.step(images).classes for images in stream.batches(batch)]).numpy()


def play_auto(model: nn.Module, stream: Stream, batch: int = 64, **options: Any) -> Answers:
    """`auto` runs the frozen model on every frame, so that its answers can be read off on the way."""
    learner, frozen = adapt(model, "auto", **options), []
    learner.source.quick.net.register_forward_hook(
        lambda _, __, logits: frozen.append(logits.argmax(1) if logits.shape[1] > 1 else logits[:, 0] > 0)
    )
    outputs = [(out.classes, out.smoothed) for out in map(learner.step, stream.batches(batch))]
    return Answers(*(torch.cat(list(column)).numpy() for column in (frozen, *zip(*outputs, strict=True))))


def text(values: Iterable[float]) -> str:
    return " ".join(f"{value:.1f}" for value in values)


def show(name: str, stream: Stream, answers: Answers, parts: bool = False) -> None:
    cells = []
    for kind, classes in answers._asdict().items():
        errors = stream.errors(classes)
        cells.append(f"{kind} {np.mean(errors):5.1f}" + (f" ({text(errors)})" if parts else ""))
    print(f"{name:34}", *cells, sep="  ", flush=True)


def reference(shared: Path, names: Sequence[str], batch: int = 64) -> None:
    for name in names or sorted(path.stem for path in (shared / "reference/streams").glob("*.parquet")):
        stream = streams.reference(shared, name)
        show(f"{name}, batch {batch}", stream, play_auto(streams.resnet20(shared), stream, batch))


def single_frames(shared: Path, names: Sequence[str]) -> None:
    reference(shared, names or ("clean-correlated", "shift-short-runs", "shift-mixed"), batch=1)


def inspection(shared: Path, names: Sequence[str]) -> None:
    for name, domains, frames in (("clean", ["clean"], 4000), ("shift", SHIFTS, 1000)):
        rates = []
        for good, defect in PAIRS if name in (names or [name]) else ():
            model, stream = streams.inspection(shared, good, defect, domains, frames)
            answers = play_auto(model, stream, class_names=["good", "defect"])
            rates.append([stream.errors(answers.frozen), stream.errors(answers.own)])
        if rates:
            frozen, own = np.mean(rates, 0)
            print(f"{name}: false rejects and missed defects  frozen {text(frozen)}  own {text(own)}")


def photos(shared: Path, names: Sequence[str]) -> None:
    """Names are MODEL or MODEL/clean or MODEL/shift, here and in the two video sections."""
    images, labels = (part[HELD_OUT_PHOTOS:] for part in streams.read(shared / "data/photos-ccby.parquet"))
    for name, clean in _cases(names, streams.PHOTO_MODELS):
        count = len(labels) if clean else 256
        stream = streams.in_turn(images[:count], labels[:count], ["clean"] if clean else PHOTO_SHIFTS)
        show(f"photos {name}", stream, play_auto(load_model(streams.PHOTO_MODELS[name]), stream, 32), True)


def pans(shared: Path, names: Sequence[str]) -> None:
    images, labels = (part[-100:] for part in streams.read(shared / "data/photos-ccby.parquet"))
    for name, clean in _cases(names, ["resnet18"]):
        count = 100 if clean else 40
        views = streams.pans(images[:count], labels[:count], 128, 16)
        stream = streams.in_turn(*views, ["clean"] if clean else PHOTO_SHIFTS)
        model = load_model(streams.PHOTO_MODELS[name], size=128)
        show(f"pans {name}", stream, play_auto(model, stream, 16), True)


def turntable(shared: Path, names: Sequence[str]) -> None:
    for name, clean in _cases(names, ["resnet18"]):
        model, images, labels = streams.turntable(shared, name)
        stream = streams.in_turn(images, labels, ["clean"] if clean else SHIFTS)
        objects = [str(label) for label in np.unique(labels)]
        show(f"turntable {name}", stream, play_auto(model, stream, 16, class_names=objects), True)


def small_models(shared: Path, names: Sequence[str]) -> None:
    """A GroupNorm network, and a BatchNorm one for digits, whose images are nothing like photographs."""
    options = {"mean": 0.5, "std": 0.5}
    model = streams.trained(
        *streams.read(shared / "data/cifar10-train.parquet"), lambda c: nn.GroupNorm(4, c)
    )
    for domains in (["clean"], SHIFTS):
        stream = streams.generated(shared, domains, "dirichlet", 2000, seed=1)
        show("GroupNorm", stream, play_auto(model, stream, **options), True)
    digits, labels = streams.read(shared / "data/mnist-test.parquet")
    model = streams.trained(digits[:5000], labels[:5000], nn.BatchNorm2d, epochs=4)
    rows = 5000 + np.argsort(labels[5000:7000], kind="stable")
    for domains in (["clean"], SHIFTS):
        stream = streams.in_turn(digits[rows], labels[rows], domains)
        show("digits, sorted", stream, play_auto(model, stream, **options), True)


def endurance(shared: Path, names: Sequence[str]) -> None:
    model = streams.resnet20(shared)
    lap = streams.generated(shared, SHIFTS, "dirichlet", 800, seed=2)
    laps = Stream.joined([Stream.plain(lap.images, lap.labels)] * 10)
    show("ten passes", laps, play_auto(model, laps), True)
    mixed = streams.generated(shared, SHIFTS[:1], "shuffled", 1500, seed=3)
    clean = streams.generated(shared, ["clean"], "shuffled", 1000, seed=4)
    rows = np.resize(np.flatnonzero(lap.labels[:800] == 3), 8000)
    one_class = Stream.plain(lap.images[rows], lap.labels[rows])
    story = Stream.joined([mixed, one_class, mixed, clean])
    show("noise, one class, noise, clean", story, play_auto(model, story), True)


def ablation(shared: Path, names: Sequence[str]) -> None:
    shifts = ("speckle_noise", "gaussian_blur", "fog:4", "glass_blur:4")
    cases = {
        "runs": streams.generated(shared, shifts, "dirichlet", 1200, seed=5),
        "shuffled": streams.generated(shared, shifts, "shuffled", 600, seed=6),
        "clean runs": streams.generated(shared, ["clean"], "dirichlet", 2400, seed=7),
    }
    variants: tuple[dict[str, Any], ...] = ({}, {"restore": False}, {"strength": 0}, {"contest": False})
    for options in variants:
        for name, stream in cases.items():
            show(f"{name} {options}", stream, play_auto(streams.resnet20(shared), stream, **options))


def guard(shared: Path, names: Sequence[str]) -> None:
    for name in names or ("clean-correlated", "shift-correlated", "shift-shuffled"):
        stream, learner = streams.reference(shared, name), Guard(adapt(streams.resnet20(shared), "tent"))
        error = np.mean(stream.errors(play(learner, stream)))
        print(
            f"{name:20}guarded tent {error:.1f}", {k: n for k, n in learner.counts.items() if n}, flush=True
        )


def collapse(shared: Path, names: Sequence[str]) -> None:
    """Tent at twenty times its learning rate, over five passes."""
    lap = streams.generated(shared, SHIFTS, "shuffled", 800, seed=8)
    stream, model = Stream.joined([Stream.plain(lap.images, lap.labels)] * 5), streams.resnet20(shared)
    print("frozen", text([np.mean(lap.errors(play(adapt(model, "frozen"), lap)))]))
    print("tent", text(stream.errors(play(adapt(model, "tent", lr=0.02), stream))))
    guarded = Guard(adapt(model, "tent", lr=0.02))
    print("guarded", text(stream.errors(play(guarded, stream))), guarded.events)


def natural_spectrum(shared: Path, names: Sequence[str]) -> None:
    print(f"{'NATURAL':24}", text(NATURAL))
    for name in ("photos-ccby", "imagenet-val-20", "cifar100-test", "coil17"):
        images = torch.from_numpy(streams.read(shared / f"data/{name}.parquet")[0][::4])
        print(f"{name:24}", text(spectrum(images.permute(0, 3, 1, 2)).mean(0).tolist()))


def _cases(names: Sequence[str], default: Iterable[str]) -> list[tuple[str, bool]]:
    parsed = (name.partition("/") for name in names or default)
    return [
        (model, kind == "clean") for model, _, only in parsed for kind in only.split() or ("clean", "shift")
    ]


SECTIONS: dict[str, Callable[[Path, Sequence[str]], None]] = {
    "reference": reference,
    "single-frames": single_frames,
    "inspection": inspection,
    "photos": photos,
    "pans": pans,
    "turntable": turntable,
    "small-models": small_models,
    "endurance": endurance,
    "ablation": ablation,
    "guard": guard,
    "collapse": collapse,
    "spectrum": natural_spectrum,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder with data/ and reference/")
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("names", nargs="*", help="only these streams or models")
    args = parser.parse_args()
    SECTIONS[args.section](args.shared, args.names)


if __name__ == "__main__":
    main()
