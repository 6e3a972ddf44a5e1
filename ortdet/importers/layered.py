"""A network given as a list of layers, as Caffe's and Darknet's are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ortdet.contract.errors import OrtdetError
from ortdet.graph.builder import OPSET, Builder, GraphError
from ortdet.graph.tensor import Tensor
from ortdet.importers.imported import require_names
from ortdet.recipe.sizes import EVERY_STRIDE, trades_sides


@dataclass(frozen=True)
class Layer:
    name: str
    place: str
    """Where the layer is written, such as `deploy.prototxt:812`."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    """No two layers share an output name."""
    emit: Callable[..., Sequence[Tensor]]
    """Takes the input tensors, and gives the outputs."""


class LayeredNetwork:
    """Emits only the layers that the wanted tensors depend on."""

    opset = OPSET

    def __init__(
        self, file: str, input_name: str, layers: Sequence[Layer], size: Sequence[int] | None = None
    ) -> None:
        """`layers` come in an order in which each follows those that it reads.

        `size` is the declared width and height, for layers that check only a count of values.
        """
        self._size = size
        self.file = file
        self.input_name = input_name
        self.layers = layers
        self._known: dict[str, Tensor] = {}

    @property
    def ends(self) -> list[str]:
        """The tensors that no layer reads."""
        read = {name for layer in self.layers for name in layer.inputs}
        return [name for layer in self.layers for name in layer.outputs if name not in read]

    def compute(self, feeds: Mapping[str, Tensor], wanted: Sequence[str]) -> list[Tensor]:
        existing = {name for layer in self.layers for name in (*layer.inputs, *layer.outputs)}
        require_names(self.file, [*feeds, *wanted], existing, [self.input_name], self.ends)
        builder = next(iter(feeds.values())).builder
        known = {name: t for name, t in self._known.items() if t.builder is builder} | dict(feeds)
        for layer in self._needed(known, wanted):
            with builder.scope(f"backbone/{layer.name}", root=True):
                try:
                    results = layer.emit(*(known[name] for name in layer.inputs))
                except GraphError as error:
                    raise OrtdetError(
                        f'{layer.place}: layer "{layer.name}" does not fit its inputs: {error}'
                    ) from error
            for name, tensor in zip(layer.outputs, results, strict=True):
                known.setdefault(name, tensor)
        if list(feeds) == [self.input_name]:
            self._require_own_size(feeds[self.input_name], wanted)
        self._known = known
        return [known[name] for name in wanted]

    def _require_own_size(self, image: Tensor, wanted: Sequence[str]) -> None:
        """A length that is spelled out for one size also fits its width and height swapped."""
        if self._size is None or image.rank != 4:
            return
        _, channels, height, width = image.shape
        if not (width and height and trades_sides((width, height), self._size)):
            return
        shape = [None, channels, height + EVERY_STRIDE, width + EVERY_STRIDE]
        larger = Builder().input("image", image.dtype, shape)
        try:
            LayeredNetwork(self.file, self.input_name, self.layers).compute(
                {self.input_name: larger}, wanted
            )
        except OrtdetError as error:
            raise OrtdetError(
                f"{self.file} works only at its declared size, {self._size[0]}x{self._size[1]}, "
                f"and would give wrong boxes at {width}x{height}. A size is width, then height. "
                f"At a larger size: {error}"
            ) from None

    def _needed(self, known: Mapping[str, Tensor], wanted: Sequence[str]) -> list[Layer]:
        missing = set(wanted) - known.keys()
        chosen = []
        for layer in reversed(self.layers):
            if missing.intersection(layer.outputs):
                chosen.append(layer)
                missing = missing.difference(layer.outputs) | (set(layer.inputs) - known.keys())
        if missing:
            raise OrtdetError(f"{self.file}: nothing feeds {', '.join(sorted(missing))}.")
        return chosen[::-1]
