"""The facts about a model: what its file states, and what its outputs look like."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from ortdet import importers
from ortdet.contract.errors import OrtdetError
from ortdet.graph.builder import Builder, GraphError, graphs_within
from ortdet.graph.network import Network
from ortdet.graph.tensor import Shape, describe
from ortdet.importers.imported import Imported
from ortdet.importers.layered import LayeredNetwork
from ortdet.importers.onnx import declared_shape
from ortdet.importers.onnx.network import OnnxNetwork
from ortdet.recipe.draft import Draft, merge
from ortdet.recipe.schema import Source

_USUAL_SIZE = (640, 640)
# Some exporters declare the size of a token input.
_LEAST_REAL_SIDE = 64
LINEAR = {"Gemm", "MatMul", "QLinearMatMul", "MatMulInteger"}
_LEARNED = {"Conv", "ConvTranspose", "QLinearConv", "ConvInteger", *LINEAR}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Exp"}
_SELECTS = (
    "The graph already selects its boxes. Export it without that step, or name the tensors that "
    "come before it in a recipe."
)


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    """For one image at the subject's size, without the batch axis."""
    steps: frozenset[str]
    """The operators that its values go through after the last learned layers."""
    layers: frozenset[str]
    """The types of those layers."""

    @property
    def is_activated(self) -> bool:
        return not self.steps.isdisjoint({"Sigmoid", "Softmax"})

    @property
    def is_computed(self) -> bool:
        """Whether the graph does arithmetic on it, as decoding would."""
        return not self.steps.isdisjoint(_ARITHMETIC)

    @property
    def activation(self) -> str:
        """What a score that is no softmax still needs."""
        return "none" if self.is_activated else "sigmoid"


@dataclass(frozen=True)
class Subject:
    source: Source
    imported: Imported
    stated: Draft
    """The part of a recipe that is no guess."""
    size: tuple[int, int]
    """The width and height at which `outputs` were measured."""
    inputs: Mapping[str, Shape | None]
    declared: Mapping[str, Shape | None]
    """An ONNX file's outputs, as it declares them."""
    outputs: Sequence[Output] = ()
    """Empty where the file states its head, or does not run."""
    obstacle: str | None = None
    """Why the outputs could not be measured, or cannot be read."""

    @property
    def graph(self) -> onnx.ModelProto | None:
        network = self.imported.network
        return network.model if isinstance(network, OnnxNetwork) else None


def examine(source: Source, size: tuple[int, int] | None) -> Subject:
    """`size` overrides the one that the file declares."""
    imported = importers.load(source, Path(), plain=True)
    network = imported.network
    stated = merge(imported.draft, {"image": {"size": size and list(size)}})
    image = stated["image"]
    sizes = [(image["size"][0], image["size"][1])] if image.get("size") else [_USUAL_SIZE]
    inputs: dict[str, Shape | None] = {network.input_name: None}
    declared = {}
    if isinstance(network, OnnxNetwork):
        inputs = {name: declared_shape(entry) for name, entry in network.inputs.items()}
        declared = {entry.name: declared_shape(entry) for entry in network.model.graph.output}
    subject = Subject(source, imported, stated, sizes[0], inputs, declared)
    if stated.get("head"):
        return subject
    if size is None and max(sizes[0]) < _LEAST_REAL_SIDE:
        del image["size"]
        sizes.insert(0, _USUAL_SIZE)
    if image.get("channels") == "bgr":
        # That is only Caffe's habit. A model that was ported to Caffe keeps its own order.
        del image["channels"]
    obstacle = _plain_obstacle(network)
    for tried in [] if obstacle else sizes:
        try:
            outputs = _measure(network, image, *tried)
        except (OrtdetError, GraphError) as error:
            obstacle = obstacle or str(error)
        else:
            selects = any("TopK" in output.steps for output in outputs)
            return replace(
                subject, size=tried, outputs=outputs, obstacle=_SELECTS if selects else None
            )
    return replace(subject, size=sizes[0], obstacle=obstacle)


def _plain_obstacle(network: Network) -> str | None:
    if not isinstance(network, OnnxNetwork):
        return None
    nodes = (node for graph in graphs_within(network.model.graph) for node in graph.node)
    if any("NonMaxSuppression" in node.op_type or "NMS" in node.op_type for node in nodes):
        return _SELECTS
    return None


def _measure(network: Network, image: Draft, width: int, height: int) -> list[Output]:
    """Each output as a head would be given it."""
    builder, channels = Builder(network.opset), 1 if image.get("channels") == "gray" else 3
    last = image.get("layout") == "nhwc"
    shape = [height, width, channels] if last else [channels, height, width]
    fed = builder.input("ortdet/input", np.float32, ["N", *shape])
    assert isinstance(network, OnnxNetwork | LayeredNetwork)
    names = network.ends
    tensors = dict(zip(names, network.compute({network.input_name: fed}, names), strict=True))
    model = network.model if isinstance(network, OnnxNetwork) else builder.export(tensors)
    producers = {name: node for node in model.graph.node for name in node.output}
    outputs = []
    for name, tensor in tensors.items():
        lengths = tuple(length for length in tensor.shape[1:] if length is not None)
        if len(lengths) < tensor.rank - 1:
            raise OrtdetError(
                f'The shape of "{name}", {describe(tensor.shape)}, depends on what the photo '
                "shows, so the graph already selects its boxes."
            )
        operators = frozenset(_last_operators(name, producers))
        outputs.append(Output(name, lengths, operators - _LEARNED, operators & _LEARNED))
    return outputs


def _last_operators(output: str, producers: Mapping[str, onnx.NodeProto]) -> Iterator[str]:
    """Back along the values to the nearest learned layers; shapes and indices do not count."""
    pending, seen = [output], set()
    while pending:
        name = pending.pop()
        node = producers.get(name)
        if node is None or name in seen or node.op_type == "Shape":
            continue
        seen.add(name)
        yield node.op_type
        if node.op_type in (*_ARITHMETIC, "Concat", "Where"):
            pending += node.input
        elif node.op_type == "ScatterND":
            pending += node.input[::2]
        elif node.op_type not in _LEARNED:
            pending += node.input[:1]
