"""A .prototxt as a graph in which every tensor is written once."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from ortdet.graph.tensor import Tensor, describe
from ortdet.importers.caffe import weighted
from ortdet.importers.caffe.catalogue import ANY, INPUTS, KINDS, TRAINING_ONLY
from ortdet.importers.caffe.inputs import declared_inputs, image_input
from ortdet.importers.caffe.node import MAX_VALUES, BlobSource, Node
from ortdet.importers.caffe.prototxt import Problem, Prototxt, refusal, suggestion
from ortdet.importers.caffe.schema import Message
from ortdet.importers.layered import Layer, LayeredNetwork

RESHAPES = ("Reshape", "Flatten", "Split")
"""The layers that keep the order of values."""


class Net:
    def __init__(self, prototxt: Prototxt, file: str, image: str | None, blobs: BlobSource) -> None:
        """`image` is the tensor that takes the photo, if it is not the obvious one."""
        problems = prototxt.problems + [
            (line, f'layer "{layer.name}" {fault}')
            for line, layer in prototxt.layers
            if (fault := _fault(layer))
        ]
        if problems:
            raise refusal(file, problems)
        self.file = file
        self.inputs = declared_inputs(prototxt, file)
        self.image = image or image_input(self.inputs)
        self.nodes = self._single_assignment(prototxt, blobs)
        self.producers = {top: node for node in self.nodes for top in node.tops}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for bottom in node.bottoms:
                self.readers[bottom].append(node)

    @property
    def declared_size(self) -> list[int] | None:
        """The image's width and height, where the file states them."""
        declared = self.inputs.get(self.image)
        return None if declared is None else declared.image_table(self.file).get("size")

    def of_type(self, *types: str) -> list[Node]:
        return [node for node in self.nodes if node.type in types]

    def before(self, name: str, types: Collection[str]) -> str:
        """The tensor from which a run of layers of these types makes `name`."""
        while name in self.producers and self.producers[name].type in types:
            name = self.producers[name].bottoms[0]
        return name

    def made_by(self, name: str, *types: str) -> Node | None:
        node = self.producers.get(name)
        return node if node is not None and node.type in types else None

    def after(self, names: Iterable[str]) -> list[Node]:
        """The layers that depend on these tensors."""
        reached, found = set(names), []
        for node in self.nodes:
            if reached.intersection(node.bottoms):
                reached.update(node.tops)
                found.append(node)
        return found

    def leading_to(self, names: Iterable[str]) -> list[Node]:
        """The layers that these tensors depend on."""
        needed, found = set(names), []
        for node in reversed(self.nodes):
            if needed.intersection(node.tops):
                needed.update(node.bottoms)
                found.append(node)
        return found[::-1]

    def strides(self) -> dict[str, float]:
        """Input pixels per cell of each map, along its width."""
        strides = dict.fromkeys([*self.inputs, self.image], 1.0)
        for node in self.nodes:
            step: float = 1
            if node.type in weighted.CONVOLUTIONS:
                step = node.pair(node.settings.convolution_param, "stride", "stride", 1)[1] or 1
            elif node.type == "Pooling":
                step = node.pair(node.settings.pooling_param, "stride", "stride", 1)[1] or 1
            elif node.type == "Upsample":
                step = max(1, node.settings.upsample_param.scale)
            step = 1 / step if node.type in ("Deconvolution", "Upsample") else step
            source = node.bottoms[1 if node.type == "Axpy" else 0]
            strides |= {top: strides[source] * step for top in node.tops if top != self.image}
        return strides

    def network(self, *, fold: bool) -> LayeredNetwork:
        """A folded layer's own tensor stays available: it is emitted only if it is asked for."""
        layers, chains = [], dict[str, list[Node]]()
        for node in self.nodes:
            if KINDS[node.type].emit is None:
                continue
            chain, source = [node], node.bottoms[0]
            if weighted.is_per_channel(node) and len(self.readers[source]) == 1:
                chain = [*chains.get(source, []), node]
            if fold and weighted.can_absorb(node) and node.tops != [self.image]:
                chains[node.tops[0]] = chain
            first = chain[0]
            layers.append(
                Layer(first.name, first.place, first.bottoms, node.tops, partial(_emit, chain))
            )
        return LayeredNetwork(self.file, self.image, layers, self.declared_size)

    def _single_assignment(self, prototxt: Prototxt, blobs: BlobSource) -> list[Node]:
        """As in Caffe, a blob's name means its last value; an input's name means the input."""
        layers = [e for e in prototxt.layers if e[1].type not in (*INPUTS, *TRAINING_ONLY)]
        writes_left = Counter(top for _, layer in layers for top in layer.top)
        batch = self.inputs[image_input(self.inputs)].batch
        current = {name: name for name in self.inputs}
        taken = {*self.inputs, *writes_left}
        nodes, problems = [], list[Problem]()
        for line, layer in layers:
            for name in layer.bottom:
                if name not in current:
                    problems.append((line, f'no layer before "{layer.name}" makes "{name}"'))
            bottoms = [current.get(name, name) for name in layer.bottom]
            for name in layer.top:
                writes_left[name] -= 1
                version = name
                if writes_left[name] or name in self.inputs:
                    while version in taken:
                        version += f"@{layer.name}"
                taken.add(version)
                current[name] = version
            tops = [current[name] for name in layer.top]
            nodes.append(Node(layer, f"{self.file}:{line}", bottoms, tops, batch, blobs))
        if problems:
            raise refusal(self.file, problems)
        return nodes


def _fault(layer: Message) -> str | None:
    if layer.type in (*INPUTS, *TRAINING_ONLY):
        return None
    if layer.type not in KINDS:
        return f'has the unknown type "{layer.type}"{suggestion(layer.type, [*KINDS, *INPUTS])}'
    python = layer.python_param
    if layer.type == "Python" and python.layer != "ProposalLayer":
        return f"is the Python class {python.module}.{python.layer}; only ProposalLayer is known"
    kind = KINDS[layer.type]
    tops = [len(layer.bottom)] if layer.type in weighted.CONVOLUTIONS else kind.tops
    for what, names, allowed in (("bottom", layer.bottom, kind.bottoms), ("top", layer.top, tops)):
        if len(names) not in allowed:
            counts = "1 or more" if allowed is ANY else " or ".join(map(str, allowed))
            return f"has {len(names)} {what}(s), but {layer.type} is known with {counts}"
    return None


def _emit(chain: Sequence[Node], *inputs: Tensor) -> list[Tensor]:
    node, emit = chain[0], KINDS[chain[0].type].emit
    assert emit is not None
    result = emit(node, *inputs) if len(chain) == 1 else weighted.folded(chain, *inputs)
    outputs = result if isinstance(result, list) else [result]
    for output in outputs:
        node.require(
            all(length is None or length > 0 for length in output.shape),
            f"makes nothing out of {describe(inputs[0].shape)}. Use a larger --size.",
        )
        node.require(
            math.prod(filter(None, output.shape)) < MAX_VALUES,
            f"makes {describe(output.shape)}, which is more values than Caffe allows.",
        )
    return outputs
