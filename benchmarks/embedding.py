"""The measurements in docs/embedding.md that `stream-engine bench --tasks` does not make.

python benchmarks/embedding.py DATA video|cost|upkeep|unknown|head [--device cuda] [--weights RESNET18]
"""

import argparse
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import stream_adapters as sa
from stream_adapters.device import pick_device, wait_for
from stream_adapters.gallery import embed_all
from stream_engine.bench.tasks.data import Objects, read_objects
from stream_engine.bench.tasks.protocol import recognised, run_tasks
from stream_engine.examples import Examples, read_examples
from stream_sources.images import Fit
from stream_sources.readers.columns import Columns

LEARNERS = [name for name in sa.method_names() if issubclass(sa.find_method(name), sa.FeatureLearner)]
FRAMES_PER_VIEW = 4
MEMORIES = {
    "frozen": None,
    "none": {"policy": "fifo", "memory": 32},  # the arriving batch and nothing else
    "fifo": {"policy": "fifo", "memory": 512},
    "minred": {"policy": "minred", "memory": 512},
}


def resnet18(args: argparse.Namespace, method: str, **options: Any) -> sa.Learner[Any]:
    model = sa.load_model("resnet18.a1_in1k", args.weights, size=args.size)
    return sa.adapt(model, method, device=args.device, **options)


def resnet20(args: argparse.Namespace, method: str, **options: Any) -> sa.Learner[Any]:
    model = sa.load_model("cifar-resnet20", args.data / "models/cifar10-resnet20.safetensors")
    return sa.adapt(model, method, device=args.device, **options)


def objects(args: argparse.Namespace, name: str = "eth80") -> Objects:
    return read_objects(str(args.data / f"{name}.parquet"), Fit((args.size, args.size)), Columns())


def cifar(args: argparse.Namespace) -> Examples:
    return read_examples(args.data / "cifar10-c/clean.parquet", Fit((32, 32)))


def video(args: argparse.Namespace) -> None:
    """ETH-80 as a camera would see it: it lingers on each gallery view, shaking a little, with noise."""
    eth, generator = objects(args), torch.Generator().manual_seed(0)
    rows = (~eth.is_query).nonzero()[:, 0].repeat_interleave(FRAMES_PER_VIEW)
    shakes = torch.randint(-2, 3, (len(rows), 2), generator=generator).tolist()
    frames = torch.stack(
        [image.roll(shake, (1, 2)) for image, shake in zip(eth.images[rows], shakes, strict=True)]
    )
    frames = (
        (frames + torch.randint(-3, 4, frames.shape, generator=generator, dtype=torch.int16))
        .clamp(0, 255)
        .byte()
    )
    for name in args.only or MEMORIES:
        for seed in args.seeds:
            options = MEMORIES[name]
            learner = resnet18(args, "ssl-replay" if options else "frozen", seed=seed, **options or {})
            for batch in frames.split(32):
                learner.step(batch)
            right = recognised(embed_all(learner, eth.images), eth).nanmean()
            print(f"{name}, seed {seed}: {right:.1f}% right; {learner.gauges()}", flush=True)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait_for(device)
    started = time.perf_counter()
    work()
    wait_for(device)
    return time.perf_counter() - started


def bare_passes(learner: sa.Learner[Any], images: Tensor) -> Callable[[], None]:
    """The backbone's passes in one step of this learner, to be repeated with nothing around them."""
    made: list[tuple[torch.nn.Module, Tensor, bool]] = []
    nets = [learner.source.quick.net, learner.model.net]
    nets += [learner.teacher.model.net] if hasattr(learner, "teacher") else []
    hooks = [
        net.register_forward_pre_hook(
            lambda it, inputs: made.append((it, inputs[0], torch.is_grad_enabled()))
        )
        for net in nets
    ]
    learner.step(images, [0] * len(images))
    for hook in hooks:
        hook.remove()

    def repeat() -> None:
        for net, pixels, learning in made:
            with torch.set_grad_enabled(learning):
                output = net(pixels)
            if learning:
                torch.autograd.grad(output.sum(), learner.weights)

    return repeat


def cost(args: argparse.Namespace) -> None:
    """A guarded step against its own forward and backward passes: the median of interleaved rounds."""
    images = objects(args).images[torch.randperm(3280, generator=torch.Generator().manual_seed(0))]
    for make, side in ((resnet20, 32), (resnet18, args.size)):
        for name in args.only or LEARNERS:
            guard = make(args, name, guard=True)
            batches = iter(guard.accept(images[:1024]).split(32))

            def step(guard: sa.Learner[Any] = guard, batches: Any = batches) -> None:
                guard.step(next(batches), [0, 1] * 16)

            step()
            guard.boundary()  # so that a teacher is at work
            bare = bare_passes(guard.learner, next(batches))
            bare()
            rounds = [(seconds(step, args.device), seconds(bare, args.device)) for _ in range(args.rounds)]
            ratio, spent = (
                statistics.median(column) for column in zip(*((a / b, a) for a, b in rounds), strict=True)
            )
            print(f"{name} at {side}: {1000 * spent:.0f} ms a step, {ratio:.2f} times its passes", flush=True)


def upkeep(args: argparse.Namespace) -> None:
    """The share of ssl-replay's step that goes to a full memory of 16,384 frames, all with keys."""
    images = cifar(args).images[:4500]
    learner, spent = resnet20(args, "ssl-replay"), [0.0]
    memory, images = learner.memory, torch.cat([images, images.flip(2), images.flip(3), images.flip(2, 3)])
    memory.offer(learner.accept(images[:16384]), random.Random(0))
    for slots in torch.arange(16384, device=args.device).split(256):
        with torch.no_grad():
            memory.describe(slots, learner.objective.project(learner.embed(memory.frames.images[slots])))
    assert len(memory) == 16384

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: Any) -> Any:
            result = []
            spent[0] += seconds(lambda: result.append(call(*arguments)), args.device)
            return result[0]

        return wrapped

    batches = images[16384:].split(32)
    learner.step(batches[0])  # the first eviction compares all the keys
    memory.offer, memory.sample, memory.describe = map(timed, (memory.offer, memory.sample, memory.describe))
    total = seconds(lambda: [learner.step(batch) for batch in batches[1 : 1 + 4 * args.rounds]], args.device)
    print(f"upkeep: {250 * spent[0] / args.rounds:.1f} ms a step, {100 * spent[0] / total:.1f}% of it")


def unknown(args: argparse.Namespace) -> None:
    """A gallery of 8 random objects with 4 views each, shown their other side and the other objects."""
    sets = {name: objects(args, name) for name in ("eth80", "coil17")}
    for method in args.only or ["frozen", "vinil"]:
        learner = resnet18(args, method)
        if learner.learns_features:
            run_tasks(learner, sets["eth80"], sets["eth80"].tasks(4), passes=5, batch_size=32)
        for name, data in sets.items():
            features, ids = embed_all(learner, data.images[data.is_query]), data.ids[data.is_query].tolist()
            outcomes: Counter[str] = Counter()
            for rng in map(random.Random, range(20)):
                gallery, chosen = sa.Gallery(learner), rng.sample(sorted(set(ids)), 8)
                for number in chosen:
                    rows = ((data.ids == number) & ~data.is_query).nonzero()[:, 0].tolist()
                    gallery.enrol(data.images[rng.sample(rows, 4)], [number] * 4)
                for found, number in zip(gallery.match(features).names, ids, strict=True):
                    verdict = "unknown" if found is None else "right" if found == str(number) else "wrong"
                    kind = "enrolled" if number in chosen else "other"
                    outcomes.update([kind, f"{kind} {verdict}"])
            shares = (
                f"{key} {100 * n / outcomes[key.split()[0]]:.0f}%"
                for key, n in outcomes.items()
                if " " in key
            )
            print(f"{method} on {name}:", ", ".join(sorted(shares)), flush=True)


def head(args: argparse.Namespace) -> None:
    """The error of the network that `export` writes, after learning from CIFAR-10 images."""
    clean = cifar(args)
    for name in args.only or ["frozen", *LEARNERS]:
        guard = resnet20(args, name, guard=True)
        labels = torch.tensor([guard.class_names.index(label) for label in clean.names], device=args.device)
        for rows in torch.arange(3500).split(32):
            guard.step(clean.images[rows], labels[rows])
        with torch.no_grad():
            held_out = guard.accept(clean.images[3500:4500])
            old_head = guard.source.net.linear(guard.model.embed(held_out))
            given, exported, unfollowed = (
                100 * (logits.argmax(1) != labels[3500:4500]).float().mean()
                for logits in (guard.predict(held_out).logits, guard.model(held_out), old_head)
            )
        print(
            f"{name}: answers {given:.1f}, export {exported:.1f}, old head {unfollowed:.1f}; {guard.events}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with eth80.parquet and the rest")
    parser.add_argument(
        "what", choices=(measures := {f.__name__: f for f in (video, cost, upkeep, unknown, head)})
    )
    parser.add_argument("--only", nargs="+", help="these methods, or memories")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--device", type=pick_device, default="auto")
    parser.add_argument("--weights", type=Path, help="ResNet-18's, where it cannot be downloaded")
    args = parser.parse_args()
    measures[args.what](args)


if __name__ == "__main__":
    main()
