"""The methods that exist, and `adapt`, which applies one to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import torch
from torch import nn

from stream_adapters.device import keep_freed_memory, pick_device
from stream_adapters.errors import AdapterError, nearest
from stream_adapters.guard import Guard
from stream_adapters.learner import Learner, autograd
from stream_adapters.models.card import card_of
from stream_adapters.models.classifier import Classifier
from stream_adapters.models.execution import Execution, Precision
from stream_adapters.options import Options, resolve
from stream_adapters.teaching.teachable import Teachable
from stream_adapters.user_code import import_object, names_a_file

ENTRY_POINT_GROUP = "stream_engine.methods"

_BUILT_IN = {
    "auto": "auto:Auto",
    "frozen": "frozen:Frozen",
    "norm": "norm:BatchNormAdaptation",
    "tent": "tent:Tent",
    "cotta": "cotta:Cotta",
    "note": "note:Note",
    "rotta": "rotta:Rotta",
    "tribe": "tribe:Tribe",
    "roid": "roid:Roid",
    "eata": "eata:Eata",
    "sar": "sar:Sar",
    "lame": "lame:Lame",
    "unmix": "unmix:Unmix",
    "vinil": "vinil:Vinil",
    "vinil-labels": "vinil_labels:VinilLabels",
    "ssl-replay": "ssl_replay:SslReplay",
    "lump": "lump:Lump",
    "cassle": "cassle:Cassle",
    "pfr": "pfr:Pfr",
    "simplecil": "incremental.simplecil:SimpleCil",
    "slda": "incremental.slda:Slda",
    "ranpac": "incremental.ranpac:Ranpac",
    "finetune": "incremental.finetune:Finetune",
    "replay": "incremental.replay:Replay",
    "lwf": "incremental.lwf:Lwf",
    "ewc": "incremental.ewc:Ewc",
    "icarl": "incremental.icarl:Icarl",
    "wa": "incremental.wa:Wa",
    "der": "incremental.der:Der",
    "foster": "incremental.foster:Foster",
    "memo": "incremental.memo:Memo",
    "adam": "incremental.adam:Adam",
    "cec": "incremental.cec:Cec",
    "limit": "incremental.limit:Limit",
    "fact": "incremental.fact:Fact",
    "fsll": "incremental.fsll:Fsll",
    "metafscil": "incremental.metafscil:MetaFscil",
    "ssil": "incremental.ssil:Ssil",
}


def method_names() -> list[str]:
    return list(_registered())


def find_method(name: str) -> type[Learner[Any]]:
    """The learner class for a registered name, or for `path/to/file.py:Class`."""
    if names_a_file(name):
        found = import_object(name)
    elif name in (known := _registered()):
        found = known[name].load()
    else:
        raise AdapterError(f"Unknown method {name!r}.{nearest(name, known)} The methods: {', '.join(known)}.")
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise AdapterError(f"The method {name!r} must be a subclass of stream_adapters.Learner.")
    return found


@dataclass(frozen=True)
class Method:
    """A learner class with all its options settled for one model."""

    name: str
    kind: type[Learner[Any]]
    options: Options
    guard: bool
    teach: bool = False

    @classmethod
    def for_model(
        cls, source: Classifier, name: str, options: Mapping[str, object], guard: bool, teach: bool = False
    ) -> "Method":
        kind = find_method(name)
        if source.execution.compile and not kind.compiles:
            raise AdapterError(f"The method {name!r} cannot be compiled. Run it without compile.")
        return cls(name, kind, resolve(kind.options_type, options, source.regime, name), guard, teach)

    def learner(self, source: Classifier, seed: int) -> Learner[Any]:
        """A new learner on `source`, whose weights any number of learners can share."""
        keep_freed_memory()
        learner = self.kind(
            self.name, source if self.kind.replays else source.without_graphs(), self.options, seed
        )
        learner = Guard(learner) if self.guard else learner
        return Teachable(learner) if self.teach and not self.kind.adds_classes else learner


def adapt(
    model: nn.Module,
    method: str = "auto",
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    threshold: float | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    guard: bool = False,
    teach: bool = False,
    precision: Precision = "float32",
    compile: bool = False,
    graphs: bool = False,
    **options: object,
) -> Learner[Any]:
    """A learner on a copy of `model`, which is left untouched.

    `mean` and `std` are needed unless the model came from `load_model` or timm. With a `size`, images of
    another size are resized whole. `threshold` is the probability from which a two-class model answers
    class 1. The device is the model's own by default. `guard` wraps the learner in a `Guard`.
    With `teach`, a label with a new name adds a class; see `Teachable`.
    `precision="bfloat16"` and `compile` trade exactness and a slow start for speed; see docs/speed.md.
    With `graphs`, a GPU replays passes as CUDA graphs; see docs/gpu.md.
    Other keywords are the method's options.
    """
    if not isinstance(model, nn.Module):
        raise AdapterError(f"adapt() takes a torch.nn.Module, not {model!r}. Get one from load_model().")
    card = card_of(model).override(
        mean=mean, std=std, size=size, class_names=class_names, threshold=threshold
    )
    where = pick_device(device or next(model.parameters(), torch.empty(0)).device)
    with autograd(False):
        source = Classifier(model, card, where, Execution(precision, compile, graphs))
    return Method.for_model(source, method, options, guard, teach).learner(source, seed)


def _registered() -> dict[str, EntryPoint]:
    known = {
        name: EntryPoint(name, f"stream_adapters.methods.{target}", ENTRY_POINT_GROUP)
        for name, target in _BUILT_IN.items()
    }
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if known.setdefault(entry.name, entry) is not entry:
            raise AdapterError(f"Two methods are named {entry.name!r}. Rename or uninstall {entry.value}.")
    return known
