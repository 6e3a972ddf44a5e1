"""Caffe models, with DetectionOutput's rows as OpenCV 4 lays them out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ortdet.contract import names
from ortdet.converter.assemble import assemble
from ortdet.dnn.frontend import Frontend, Layer, Program
from ortdet.dnn.opencv import Array, DnnError
from ortdet.graph.tensor import Shape
from ortdet.importers.caffe import import_caffe
from ortdet.importers.caffe.caffemodel import zeros
from ortdet.importers.caffe.catalogue import KINDS
from ortdet.importers.caffe.net import Net
from ortdet.importers.caffe.prototxt import read_prototxt
from ortdet.recipe import draft as drafts
from ortdet.recipe.schema import Source

_HEADS = ("DetectionOutput", "CenternetOutput")


class Caffe(Frontend):
    def __init__(self, prototxt: Path, weights: Path | None) -> None:
        source = Source(model=str(prototxt), weights=str(weights) if weights else None)
        imported = import_caffe(source, Path(), plain=False)
        net = Net(read_prototxt(prototxt), prototxt.name, None, zeros)
        super().__init__(imported, list(_layers(net)), list(net.inputs))
        proposals = net.of_type("Proposal", "Python")
        self._im_info = proposals[0].bottoms[2] if proposals else None

    def programs(self, wanted: Sequence[Layer], shape: Shape, target: str) -> list[Program]:
        programs = [self._detections(w.name, shape, target) for w in wanted if w.type in _HEADS]
        if others := [layer for layer in wanted if layer.type not in _HEADS]:
            blob = self.blob_input(shape, target)
            programs.append(Program(blob.builder.export(self.read_layers(blob, others))))
        return programs

    def side_feeds(self, inputs: Mapping[str, Array], blob: Array) -> dict[str, Array]:
        if self._im_info is None:
            return {}
        height, width = blob.shape[2:]
        info = np.ravel(inputs.get(self._im_info, []))
        if len(info) < 3 or (info[0], info[1]) != (height, width):
            raise DnnError(
                f"{self.file} needs the blob's height and width, and the photo's scale: call "
                f'setInput(np.float32([[{height}, {width}, scale]]), "{self._im_info}").'
            )
        return {names.IMAGE_SCALE: info[2:3]}

    def _detections(self, name: str, shape: Shape, target: str) -> Program:
        _, channels, height, width = shape
        image = {"size": [width, height]} if width else {"resize": "pad"}
        asked = {
            "source": {"model": self.file},
            "image": {**image, "channels": "gray" if channels == 1 else "bgr"},
            "select": {"clip": False},
            "export": {
                "input": "tensor",
                "target": target,
                "bake_thresholds": True,
                # After proposals, the layer has normalized_bbox: false.
                "relative": self._im_info is None,
            },
        }
        declared = {"size": self.imported.draft["image"].get("size")}
        recipe = drafts.complete({**self.imported.draft, "image": declared}, asked, self.file)
        model, _ = assemble(recipe, self.imported.network)
        return Program(model, partial(_table, name))


def _layers(net: Net) -> Iterator[Layer]:
    in_heads = [node for node in net.nodes if KINDS[node.type].emit is None]
    in_heads += net.after(top for node in in_heads for top in node.tops)
    seen = Counter[str]()
    for node in net.nodes:
        repeats = seen[node.name]
        seen[node.name] += 1
        parts = {f"{node.name}_{repeats}" if repeats else node.name: node.tops}
        if node.type == "Convolution":
            # OpenCV makes a layer of each top, under the top's name.
            parts = {name: [top] for name, top in zip(node.settings.top, node.tops, strict=True)}
        for name, tops in parts.items():
            is_end = not any(net.readers[top] for top in tops)
            yield Layer(name, node.type, None if node in in_heads else tops[0], is_end)


def _table(name: str, outputs: Mapping[str, Array]) -> dict[str, Array]:
    """[1, 1, images * keep_top_k, 7]: the real rows of all images, then zeros."""
    scores = outputs[names.SCORES]
    real = np.arange(scores.shape[1]) < outputs[names.COUNTS]
    columns = real.nonzero()[0], outputs[names.CLASSES][real], scores[real]
    table = np.zeros((1, 1, max(scores.size, 1), 7), np.float32)
    table[0, 0, : len(columns[0])] = np.column_stack([*columns, outputs[names.BOXES][real]])
    return {name: table}
