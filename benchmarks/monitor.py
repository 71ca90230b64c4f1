"""The figures in docs/signals.md. Errors of estimates are in points of accuracy.

    python benchmarks/monitor.py SHARED SECTION [NAME...] [--records FOLDER]

The learners' outputs are kept in FOLDER, and are not made again while they are there.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import auto_streams as streams
import monitor_streams
import numpy as np
import torch
from auto import HELD_OUT_PHOTOS
from auto_streams import Array, Stream
from monitor_baselines import recorded
from torch import nn

from stream_adapters import Learner, Output, adapt, load_model
from stream_adapters.monitor import Monitor

METHODS = ("frozen", "tent", "note", "auto")
BLOCK = 1000  # frames
IN_TIME = 500  # An event this soon after a change has detected it. Any other is a false alarm.
PHOTO_SHIFTS = ("clean", "gaussian_noise:2", "defocus_blur:2", "contrast:3")


def blocks(file: Path, make: Callable[[], Learner[Any]], stream: Stream, with_aetta: bool = False) -> Array:
    """Per block, in %: the accuracy, the monitor's estimate at its end, the mean confidence, and AETTA."""
    record, source = recorded(file, make, stream, 64, with_aetta), make().source
    monitor, rows = Monitor(source, shadow=0), []
    for start in range(0, len(stream.labels) - BLOCK + 1, BLOCK):
        here = slice(start, start + BLOCK)
        logits, images = record.logits[here], torch.from_numpy(stream.images[here]).permute(0, 3, 1, 2)
        output = Output(logits, logits.softmax(1), logits.argmax(1))
        right = output.classes.numpy() == stream.labels[here]
        estimate = monitor.observe(images, output).accuracy_estimate
        rows.append([right.mean(), estimate, output.probs.amax(1).mean(), record.aetta[here].nanmean()])
    return 100 * np.array(rows, float)


def show(name: str, parts: Iterable[Array]) -> None:
    rows = np.concatenate(list(parts))
    errors = rows[:, 1:] - rows[:, :1]
    estimate, confidence, aetta = np.abs(errors).mean(0)
    print(
        f"{name:34}{len(rows):4} blocks  accuracy {rows[:, 0].mean():4.1f}  estimate {estimate:4.1f} "
        f"(bias {errors[:, 0].mean():+5.1f}, from {errors[:, 0].min():+3.0f} to {errors[:, 0].max():+3.0f})  "
        f"confidence {confidence:4.1f}" + ("" if np.isnan(aetta) else f"  AETTA {aetta:4.1f}"),
        flush=True,
    )


def compare(shared: Path, records: Path, cases: Iterable[tuple[str, Stream]], with_aetta: bool) -> None:
    model, found = streams.resnet20(shared), defaultdict(list)
    for name, stream in cases:
        for method in METHODS:
            rows = blocks(records / name / f"{method}.pt", partial(adapt, model, method), stream, with_aetta)
            show(f"{name} {method}", [rows])
            found[method].append(rows)
        show(name, (found[method][-1] for method in METHODS))
    for method, parts in found.items():
        show(method, parts)
    show("all", (rows for parts in found.values() for rows in parts))


def reference(shared: Path, records: Path, names: Sequence[str]) -> None:
    compare(shared, records, monitor_streams.fixed(shared), with_aetta=True)


def development(shared: Path, records: Path, names: Sequence[str]) -> None:
    compare(shared, records, monitor_streams.development(shared), with_aetta=False)


def photos(shared: Path, records: Path, names: Sequence[str]) -> None:
    """Names are MODEL/METHOD. A block has one corruption; its 616 photographs repeat to fill it."""
    images, labels = (part[HELD_OUT_PHOTOS:] for part in streams.read(shared / "data/photos-ccby.parquet"))
    rows = np.arange(BLOCK) % len(labels)
    stream = streams.in_turn(images[rows], labels[rows], PHOTO_SHIFTS)
    for name in names or ("mobilenet/frozen", "mobilenet/auto"):
        model, method = name.split("/")
        make = partial(adapt, load_model(streams.PHOTO_MODELS[model]), method)
        show(name, [blocks(records / f"{name}.pt", make, stream)])


def unlike(shared: Path, records: Path, names: Sequence[str]) -> None:
    """The frozen model on video, on two classes, and on pictures that are no photographs."""
    domains = ("clean", "gaussian_noise", "defocus_blur", "contrast")
    digits, numbers = streams.read(shared / "data/mnist-test.parquet")
    reader = streams.trained(digits[:5000], numbers[:5000], nn.BatchNorm2d, epochs=4)
    inspector, line = streams.inspection(shared, 0, 8, domains, BLOCK)
    sorter, views, objects = streams.turntable(shared, "mobilenet")
    cases: dict[str, tuple[nn.Module, Stream, dict[str, Any]]] = {
        "digits": (
            reader,
            streams.in_turn(digits[-BLOCK:], numbers[-BLOCK:], domains),
            {"mean": 0.5, "std": 0.5},
        ),
        "inspection": (inspector, line, {"class_names": ["good", "defect"]}),
        "turntable": (
            sorter,
            streams.in_turn(views[:BLOCK], objects[:BLOCK], domains),
            {"class_names": list(map(str, range(17)))},
        ),
    }
    for name, (model, stream, options) in cases.items():
        rows = blocks(records / f"{name}.pt", partial(adapt, model, "frozen", **options), stream)
        show(name, [rows])
        print(
            *(f"    {d}: {row[0]:.0f}, estimated {row[1]:.0f}" for d, row in zip(domains, rows, strict=True))
        )


def changes(shared: Path, records: Path, names: Sequence[str]) -> None:
    """Change events depend on the pixels alone, so the smallest of models will do."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    learner = adapt(model, "frozen", mean=0, std=1)
    totals: dict[str, dict[str, Any]] = {}
    for name, frames, known in monitor_streams.changing(shared):
        monitor, events = Monitor(learner.source, shadow=0), []
        for number, images in enumerate(torch.from_numpy(frames).permute(0, 3, 1, 2).split(32), 1):
            if monitor.observe(images, learner.glance(images)).shifted:
                events.append(32 * number)
        row, _, case = name.partition("/")
        total = totals.setdefault(row, {"frames": 0, "false": 0, "delays": [], "missed": []})
        for change in known:
            if soon := [event for event in events if change < event <= change + IN_TIME]:
                total["delays"].append(soon[0] - change)
                events.remove(soon[0])
            else:
                total["missed"].append(case or int(change))
        total["frames"] += len(frames)
        total["false"] += len(events)
    for row, total in totals.items():
        frames, false, delays, missed = total.values()
        found = f"  detected {len(delays)} of {len(delays) + len(missed)}" if delays or missed else ""
        delay = f" after {np.median(delays):.0f} frames, at most {max(delays)}" if delays else ""
        print(f"{row:34}{frames:7} frames  {false} false{found}{delay}", *missed and ["; missed", *missed])


def cost(shared: Path, records: Path, names: Sequence[str]) -> None:
    """Names are MODEL/BATCH. Processor time in the monitor against that in the learner."""
    for name in names or ("resnet20/64", "resnet20/1"):
        model, batch = name.split("/")
        small = model == "resnet20"
        net = streams.resnet20(shared) if small else load_model(streams.PHOTO_MODELS[model])
        data = streams.read(shared / "data" / ("cifar10-c/fog.parquet" if small else "photos-ccby.parquet"))
        batches = list(Stream.plain(*(part[:960] for part in data)).batches(int(batch)))
        shares = []
        for method in METHODS if small else ("frozen", "auto"):
            learner = adapt(net, method)
            monitor, spent = Monitor(learner.source), np.zeros(2)
            for number, images in enumerate(islice(cycle(batches), (3 if small else 1) * len(batches))):
                start = time.process_time()
                output = learner.step(images)
                middle = time.process_time()
                monitor.observe(images, output, output if method == "frozen" else None)
                if number * int(batch) >= 128:  # The first passes of each size are slow.
                    spent += middle - start, time.process_time() - middle
            shares.append(f"{method} {100 * spent[1] / spent[0]:+.1f}%")
        print(f"{name}, {torch.get_num_threads()} threads:", *shares, sep="  ", flush=True)


SECTIONS = {section.__name__: section for section in (reference, development, photos, unlike, changes, cost)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path, help="the folder with data/ and reference/")
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("names", nargs="*", help="the cases of the sections photos and cost")
    parser.add_argument("--records", type=Path, metavar="FOLDER", help="a temporary one by default")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        SECTIONS[args.section](args.shared, Path(args.records or folder, args.section), args.names)


if __name__ == "__main__":
    main()
