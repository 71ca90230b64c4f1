"""The figures of docs/new-classes.md.

    python benchmarks/new_classes.py DATA teach
    python benchmarks/new_classes.py DATA cifar100|methods|few-shot|vit|digits -o RESULTS [options of bench]

DATA holds the shared Parquet files and models/. Finished runs in RESULTS are not repeated.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

import stream_adapters as sa
from stream_engine.examples import read_examples
from stream_sources.images import Fit
from stream_sources.shifts.corruptions import corrupt

SHOTS, WARM_UP = 5, 128
FROM_SCRATCH = "lr=0.03,mirror=false,crop=0.7"
DIGITS = [f"{name},{FROM_SCRATCH}" for name in ("joint", "finetune", "lwf")]
DIGITS += [f"{name},{FROM_SCRATCH},memory=400" for name in ("replay", "icarl", "wa")]
DIGITS += [f"replay,{FROM_SCRATCH},memory=400,steps=2", f"ssil,{FROM_SCRATCH},memory=400,clusters=10"]
BUDGET = "megabytes=5"


def digit_net() -> nn.Module:
    """A small untrained network, the same each time."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in ((3, 16, 5), (16, 32, 3), (32, 64, 3)):
        layers += [nn.Conv2d(inputs, outputs, kernel, 2, kernel // 2), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(1024, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10)
    )


def split_digits(data: Path, folder: Path) -> None:
    """Of every ten digits, two are for testing, one for choosing settings, and seven for learning."""
    table = pq.read_table(data / "mnist-test.parquet")
    place = np.arange(len(table)) % 10
    for name, chosen in {"test": place < 2, "validation": place == 2, "train": place > 2}.items():
        pq.write_table(table.filter(chosen), folder / f"digits-{name}.parquet")


def protocols(data: Path, folder: Path) -> dict[str, str]:
    cifar = f"{data}/cifar100-train.parquet --test {data}/cifar100-test.parquet --fit whole"
    resnet20 = f"{cifar} --model cifar-resnet20 --weights {data}/models/cifar10-resnet20.safetensors"
    rehearsing = ",".join(f"{name},memory=400" for name in ("replay", "icarl", "wa"))
    expanding = ",".join(f"{name},{BUDGET}" for name in ("der", "foster", "memo"))
    variants = ",".join(f"adam,variant={name}" for name in ("finetune", "ssf", "adapter", "prompt"))
    return {
        "cifar100": f"{cifar} --model resnet18.a1_in1k --size 96 --increments 10 "
        "--method slda,slda,stages=0,ranpac,joint,depth=0.25,lr=0.01",
        "methods": f"{resnet20} --max-classes 16 --increments 4 --passes 2 --batch-size 32 "
        f"--method slda,ranpac,finetune,lwf,ewc,{rehearsing},{expanding},adam",
        "few-shot": f"{resnet20} --max-classes 30 --base-classes 15 --increments 3 --shots 5 --passes 3 "
        "--method slda,cec,limit,fact,fsll,metafscil",
        "vit": f"{cifar} --model vit_tiny_patch16_224.augreg_in21k_ft_in1k --size 64 --max-classes 12 "
        f"--labelled 50 --increments 2 --batch-size 32 --method {variants}",
        "digits": f"{folder}/digits-train.parquet --test {folder}/digits-test.parquet "
        f"--model {__file__}:digit_net --size 28 --mean 0.13 --std 0.3 --increments 5 --labelled 200 "
        f"--passes 10 --batch-size 32 --method {','.join(DIGITS)}",
    }


def labelled(path: Path, size: int) -> tuple[Tensor, Tensor]:
    ids = torch.tensor(pq.read_table(path, columns=["label"])["label"].to_pylist())
    return read_examples(path, Fit((size, size))).images, ids


def trial(
    model: nn.Module, method: str, old: tuple[Tensor, Tensor], new: list[Tensor], shifts: list[str]
) -> None:
    """Teach some classes on the clean stream, then mix their other images into it under each shift."""
    learner, rng = sa.adapt(model, method, guard=True, teach=True), np.random.default_rng(0)
    own = len(learner.class_names)
    for batch in old[0][:WARM_UP].split(32):
        learner.step(batch)
    for number, images in enumerate(new):
        learner.teach(images[:SHOTS], [f"new {number}"] * SHOTS)
    images = torch.cat([old[0][WARM_UP:], *(images[SHOTS:] for images in new)])
    ids = torch.cat([old[1][WARM_UP:], *(torch.full((len(x) - SHOTS,), own + n) for n, x in enumerate(new))])
    order = rng.permutation(len(ids))
    images, ids = images[order].permute(0, 2, 3, 1).numpy(), ids[order]
    for shift in shifts:
        name, _, severity = shift.partition(":")
        shifted = np.stack([corrupt(image, name, int(severity or 0), rng) for image in images])
        outputs = [learner.step(batch) for batch in torch.from_numpy(shifted).permute(0, 3, 1, 2).split(32)]
        logits = torch.cat([output.logits for output in outputs])
        right, untaught = (100.0 * (scores.argmax(1) == ids) for scores in (logits, logits[:, :own]))
        print(
            f"| {method} | {len(new)} | {shift} | {untaught[ids < own].mean():.1f} | "
            f"{right[ids < own].mean():.1f} | {right[ids >= own].mean():.1f} |",
            flush=True,
        )


def teach(data: Path) -> None:
    print("| method | classes taught | shift | old, untaught | old | new |")
    model = sa.load_model("cifar-resnet20", data / "models/cifar10-resnet20.safetensors")
    old = tuple(part[4000 : 5000 + WARM_UP] for part in labelled(data / "cifar10-c/clean.parquet", 32))
    images, ids = labelled(data / "cifar100-test.parquet", 32)
    new = [images[ids == index] for index in (30, 50, 55, 62, 82)]
    for single in new:
        trial(model, "frozen", old, [single], ["clean"])
    for method in ("frozen", "auto"):
        trial(model, method, old, new, ["clean", "contrast:5", "gaussian_noise:5"])
    model = sa.load_model("resnet18.a1_in1k", size=128)
    old = tuple(part[-WARM_UP - 272 :] for part in labelled(data / "photos-ccby.parquet", 128))
    images, ids = labelled(data / "eth80.parquet", 128)
    views = torch.randperm(41, generator=torch.Generator().manual_seed(0))[:21]
    new = [images[ids == index][views] for index in (3, 19, 35, 51, 67)]
    for method in ("frozen", "auto"):
        trial(model, method, old, new, ["clean", "contrast:4"])
    learner = sa.adapt(sa.load_model("resnet18.a1_in1k"), "auto", guard=True, teach=True)
    learner.step(old[0][:8])
    started = time.process_time()
    learner.teach(new[0][:SHOTS], ["new"] * SHOTS)
    print(f"Five shots for ResNet-18 at 224 under auto: {time.process_time() - started:.2f} s of CPU time")


def main() -> None:
    data, name, *extra = sys.argv[1:]
    if name == "teach":
        teach(Path(data))
        return
    with tempfile.TemporaryDirectory() as folder:
        split_digits(Path(data), Path(folder))
        words = protocols(Path(data), Path(folder))[name].split()
        subprocess.run([sys.executable, "-m", "stream_engine", "bench", *words, *extra], check=True)


if __name__ == "__main__":
    main()
