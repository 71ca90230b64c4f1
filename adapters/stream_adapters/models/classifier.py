"""A network as learners use it: pixels in, logits out, with cheap copies that own only what they adapt."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stream_adapters.errors import AdapterError
from stream_adapters.graphs import cache
from stream_adapters.models.card import Card
from stream_adapters.models.execution import Execution, Listener, Listeners
from stream_adapters.models.folding import try_folding
from stream_adapters.models.kernels import use_kernels, use_plain
from stream_adapters.models.pixels import Normaliser
from stream_adapters.options import Regime
from stream_adapters.parts.norms import Norm, Observation, swap_norms

BATCH_NORM = (nn.BatchNorm2d,)
AFFINE_LAYERS = (*BATCH_NORM, nn.BatchNorm1d, nn.GroupNorm, nn.LayerNorm)
SMALL_SIDE = 64
EAGER = Execution()
_HEAD_LAYERS = (nn.Linear, nn.Conv2d)


def head_of(net: nn.Module) -> str:
    """The name of the layer that makes the logits: the last linear or convolutional one."""
    layers = [name for name, layer in net.named_modules() if isinstance(layer, _HEAD_LAYERS)]
    if not layers:
        raise AdapterError("The model has no linear or convolutional layer to make logits with.")
    return str(layers[-1])


class Classifier:
    """A private copy of the user's network, always in evaluation mode, with its preprocessing."""

    def __init__(
        self, net: nn.Module, card: Card, device: torch.device, execution: Execution = EAGER
    ) -> None:
        if card.mean is None or card.std is None:
            raise AdapterError(
                "The model does not say how its input is normalised. Give the mean and std that it was "
                "trained with (--mean, --std); use 0 and 1 if it takes pixels in [0, 1]."
            )
        execution.check(device)
        self.card, self.device, self.execution = card, device, EAGER  # until the probe is over
        self._known: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}
        self._listeners: list[tuple[str, Listener]] = []
        self.net = copy.deepcopy(net).eval().requires_grad_(False).to(device, torch.float32)
        self.net.zero_grad()
        use_plain(self.net)
        self._use_layout(torch.channels_last)
        self._normaliser = Normaliser(card.mean, card.std, device)
        self._state: dict[str, Tensor] = {}
        self.norms: list[Norm] = []
        self.graphs = cache.Graphs(False)
        self.head, self.num_classes = self._probe()
        self.execution = execution
        self.graphs = cache.Graphs(execution.graphs and cache.suits(self.net, device), self.net)
        if device.type == "cpu":
            use_kernels(self.net)
        layer = self.net.get_submodule(self.head)
        self.feature_size: int = layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels  # type: ignore[assignment]
        self.class_names = list(card.class_names or map(str, range(self.num_classes)))
        if len(self.class_names) != self.num_classes:
            raise AdapterError(
                f"{len(self.class_names)} class names for {self.num_classes} classes. List the names alone."
            )
        if card.threshold is not None and self.num_classes != 2:
            raise AdapterError(
                f"A threshold needs a two-class model; this one has {self.num_classes} classes."
            )

    def __getstate__(self) -> dict[str, object]:
        """Folded weights are quicker to make again than to send."""
        return {key: value for key, value in vars(self).items() if key != "_folding" or not self._folding[0]}

    def on(self, device: torch.device) -> "Classifier":
        """The same model on a device."""
        return self if device == self.device else Classifier(self.net, self.card, device, self.execution)

    def without_graphs(self) -> "Classifier":
        """The same network, for a caller that may do anything to it or to its clones."""
        if not self.graphs.enabled:
            return self
        twin = copy.copy(self)
        twin.graphs = cache.Graphs(False)
        return twin

    @property
    def quick(self) -> "Classifier":
        """The same function with BatchNorm folded away, on a CPU, if these weights never change.

        It has this model's listeners, and keeps the first BatchNorm layer for them. Hooks on `net` miss it.
        """
        return self._folding[0] or self

    @property
    def regime(self) -> Regime:
        """Which of a paper's settings suit this model."""
        if self.num_classes > 100 or max(self.card.size or (0,)) > SMALL_SIDE:
            return "imagenet"
        return "cifar10" if self.num_classes <= 10 else "cifar100"

    def __call__(self, images: Tensor) -> Tensor:
        """Logits [N, K] for uint8 or [0, 1] images, using stored statistics. One logit z becomes (0, z)."""
        known = self._known.get((images.data_ptr(), images.shape)) if self._known else None
        if known and all(layer == self.head for layer, _ in self._listeners):
            for _, listen in self._listeners:
                listen(known[1])
            return known[0]
        return self._pass(images, None)[0]

    @contextmanager
    def together(self, batches: Sequence[Tensor]) -> Iterator[None]:
        """Make one pass for these batches. Inside the block it answers each, to the head's listeners too."""
        found: list[Tensor] = []
        with torch.no_grad(), self.listening(self.head, found.append):
            logits = self(torch.cat(list(batches)))
        if len(found) == 1 and len(found[0]) == len(logits):  # or the head's input cannot be divided
            parts = (whole.split([len(batch) for batch in batches]) for whole in (logits, found[0]))
            keys = ((batch.data_ptr(), batch.shape) for batch in batches)
            self._known = dict(zip(keys, zip(*parts, strict=True), strict=True))
        try:
            yield
        finally:
            self._known = {}

    @overload
    def observe(self, images: Tensor) -> tuple[Tensor, Observation]: ...

    @overload
    def observe[ObservationT: Observation](
        self, images: Tensor, observation: ObservationT
    ) -> tuple[Tensor, ObservationT]: ...

    def observe(self, images: Tensor, observation: Observation | None = None) -> tuple[Tensor, Observation]:
        """Logits with the swapped layers looking at this batch, and what they would store on a commit."""
        return self._pass(images, observation or Observation())

    @contextmanager
    def listening(self, layer: str, listener: Listener) -> Iterator[None]:
        """Show `listener` a layer's input in each pass made inside the block, compiled or not."""
        self._listeners.append((layer, listener))
        try:
            yield
        finally:
            self._listeners.remove((layer, listener))

    @contextmanager
    def features(self) -> Iterator[list[Tensor]]:
        """Collect the input of the head, as [N, D], from each pass made inside the block."""
        found: list[Tensor] = []

        def collect(x: Tensor) -> None:
            x = x if isinstance(self.net.get_submodule(self.head), nn.Linear) else x.movedim(1, -1)
            found.append(x if x.ndim == 2 else x.flatten(1, -2).mean(1))

        with self.listening(self.head, collect):
            yield found

    def embed(self, images: Tensor) -> Tensor:
        """The input of the head [N, D], using stored statistics."""
        with self.features() as found:
            self(images)
        if not found or len(found[0]) != len(images):
            raise AdapterError(
                f"The model's last layer, {self.head}, does not get one row of features for each image, so "
                "there is no embedding. End the model with pooling and a linear layer."
            )
        return found[0]

    def affine_names(self, layers: tuple[type[nn.Module], ...] = AFFINE_LAYERS) -> list[str]:
        """The names of the scales and shifts of normalisation layers."""
        return [
            name
            for name, _ in self.net.named_parameters()
            if isinstance(self.net.get_submodule(name.rpartition(".")[0]), layers)
        ]

    def backbone_names(self) -> list[str]:
        """The names of the parameters outside the head, in the network's order."""
        return [name for name, _ in self.net.named_parameters() if name.rpartition(".")[0] != self.head]

    def clone(
        self,
        *,
        owns: Iterable[str] = (),
        trains: bool = True,
        norm: Callable[[nn.BatchNorm2d], Norm] | None = None,
    ) -> "Classifier":
        """A copy that shares every parameter but those it `owns`, with each 2-D BatchNorm made a `norm`."""
        twin = copy.copy(self)
        twin._folding, twin._listeners, twin._known = (None, self._folding[1]), [], {}
        owned = list(owns)
        private = {id(self.net.get_parameter(name)) for name in owned}
        private |= {id(buffer) for layer in self.norms for buffer in layer.buffers()}
        tensors = (*self.net.parameters(), *self.net.buffers())
        twin.net = copy.deepcopy(self.net, {id(t): t for t in tensors if id(t) not in private})
        if norm is not None:
            swap_norms(twin.net, norm, self._folding[1])
        twin.graphs = cache.Graphs(self.graphs.enabled, twin.net)
        twin.norms = [layer for layer in twin.net.modules() if isinstance(layer, Norm)]
        statistics = {id(buffer) for layer in twin.norms for buffer in layer.buffers()}
        twin._state = {name: twin.net.get_parameter(name) for name in owned}
        twin._state |= {name: buffer for name, buffer in twin.net.named_buffers() if id(buffer) in statistics}
        for parameter in twin.parameters:
            parameter.requires_grad_(trains)
        return twin

    def plain_net(self) -> nn.Module:
        """A copy of the network with torch's usual kernels and layout."""
        net = copy.deepcopy(self.net).requires_grad_(False)
        use_plain(net)
        for parameter in net.parameters():
            parameter.data = parameter.data.contiguous()
        return net

    def with_norms(self) -> "Classifier":
        """This copy, for a method that is nothing without swapped layers."""
        if not self.norms:
            raise AdapterError("It adapts 2-D BatchNorm layers, and there are none. Try tent or cotta.")
        return self

    @property
    def parameters(self) -> list[nn.Parameter]:
        """The parameters that this copy owns."""
        return [tensor for tensor in self._state.values() if isinstance(tensor, nn.Parameter)]

    @property
    def owned_names(self) -> list[str]:
        return [name for name, tensor in self._state.items() if isinstance(tensor, nn.Parameter)]

    def state_dict(self) -> dict[str, Tensor]:
        """Owned parameters and the statistics of swapped layers: all that can differ from the source."""
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in self._state.items()}:
            raise AdapterError("its tensors have other names or shapes. Use the model that made it.")
        with torch.no_grad():
            for name, tensor in self._state.items():
                tensor.copy_(state[name])

    @cached_property
    def _folding(self) -> tuple["Classifier | None", frozenset[str]]:
        """The folded copy, and the BatchNorm layers that alone read their input."""
        if self.card.size is None or self.device.type != "cpu":
            return None, frozenset()
        noise = torch.rand(1, 3, *self.card.size, generator=torch.Generator().manual_seed(0))
        if (found := try_folding(self.net, self._normaliser(noise, self._layout))) is None:
            return None, frozenset()
        twin = copy.copy(self)
        twin.net, twin._folding = found.net, (None, frozenset())
        twin.graphs = cache.Graphs(self.graphs.enabled)
        return twin, found.sole_readers

    def _pass[SeenT: Observation | None](self, images: Tensor, observation: SeenT) -> tuple[Tensor, SeenT]:
        """A graph calls no Python, so the head's listeners hear of its input afterwards."""
        if not self.graphs.enabled or any(layer != self.head for layer, _ in self._listeners):
            return self._observed(images, observation, self._listeners), observation
        logits, observation, inputs = self.graphs(self._heard, images, observation, bool(self._listeners))
        for (_, listen), x in itertools.product(self._listeners, inputs):
            listen(x)
        return logits, observation

    def _heard[SeenT: Observation | None](
        self, images: Tensor, observation: SeenT, head: bool
    ) -> tuple[Tensor, SeenT, list[Tensor]]:
        inputs: list[Tensor] = []
        logits = self._observed(images, observation, [(self.head, inputs.append)] if head else [])
        return logits, observation, inputs

    def _observed(self, images: Tensor, observation: Observation | None, listeners: Listeners) -> Tensor:
        norms = () if observation is None else self.norms
        for norm in norms:
            vars(norm)["observation"] = observation  # a module's own setattr is slow
        try:
            return self._counted(self._logits(images, listeners))
        finally:
            for norm in norms:
                vars(norm)["observation"] = None

    def _counted(self, logits: Tensor) -> Tensor:
        if logits.shape[1] != self.num_classes:
            raise AdapterError(
                f"The model returned {logits.shape[1]} logits where its last layer has {self.num_classes}. "
                "Give its input size, so that they can be counted."
            )
        return logits

    def _use_layout(self, layout: torch.memory_format) -> None:
        self._layout = layout
        for parameter in self.net.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=layout)

    def _logits(self, images: Tensor, listeners: Listeners = ()) -> Tensor:
        try:
            x = self._normaliser(images, self._layout)
            logits = self.execution.run(self.net, x, listeners)
        except RuntimeError as error:
            # Networks that flatten with .view() only work on contiguous activations.
            if self._layout == torch.contiguous_format or "view size is not compatible" not in str(error):
                raise
            self._use_layout(torch.contiguous_format)
            return self._logits(images, listeners)
        if not isinstance(logits, Tensor) or logits.numel() != logits.shape[:2].numel():
            found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise AdapterError(f"The model must return logits of shape [N, classes], not {found}.")
        logits = logits.reshape(len(images), -1).float()
        return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def _probe(self) -> tuple[str, int]:
        """The head's name and the number of classes: from a pass if the input size is known."""
        head = head_of(self.net)
        if self.card.size is None:
            return head, max(2, len(self.net.get_parameter(f"{head}.weight")))
        height, width = self.card.size
        names, called = {layer: name for name, layer in self.net.named_modules()}, [head]
        with ExitStack() as hooks:
            for layer in names:
                if isinstance(layer, _HEAD_LAYERS):
                    hooks.enter_context(
                        layer.register_forward_pre_hook(lambda it, _: called.append(names[it]))
                    )
            try:
                logits = self._logits(torch.zeros(2, 3, height, width, device=self.device))
            except (RuntimeError, AssertionError, TypeError) as error:
                raise AdapterError(
                    f"The model does not take RGB images of {height}x{width}: {error}"
                ) from error
        return called[-1], logits.shape[1]
