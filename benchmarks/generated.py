"""A small detector of each family with seeded weights, for machines without the corpus."""

from pathlib import Path

import cv2
import numpy as np
import onnx

from benchmarks.scenes import Array
from ortdet.graph import ops
from ortdet.graph.builder import Builder
from ortdet.graph.tensor import Tensor

SIZE = 256
FAMILIES = ["ssd", "centernet", "yolo", "faster_rcnn", "dense", "detr", "yolo_v1"]

_WIDTH = 32
_RECIPE = """
source = {{ model = "{family}.onnx" }}
image = {{ size = [256, 256], channels = "rgb", mean = 128, std = 64, resize = "{resize}" }}
[head]
family = "{family}"
"""
_HEADS = {
    "ssd": """
scores = "conf"
boxes = "loc"
activation = "none"
levels = [{ min_sizes = [24, 48], ratios = [2] }]
[select]
score = 0.25
max_detections = 200
""",
    "centernet": """
heatmap = "hm"
sizes = "wh"
activation = "sigmoid"
size_coding = "log"
stride = 8
""",
    "yolo": """
activation = "sigmoid"
levels = [{ map = "map", anchors = [[20, 30], [60, 45]] }]
""",
    "faster_rcnn": """
[head.proposal]
scores = "objectness"
deltas = "moves"
activation = "sigmoid"
feat_stride = 8
scales = [2, 4]
post_nms_topn = 50
[head.roi]
pooling = "max"
features = "features"
input = "pooled"
pooled_size = 3
scores = "cls"
deltas = "bbox"
activation = "softmax"
""",
    "dense": """
predictions = "map"
layout = "channels_first"
activation = "sigmoid"
box_coding = "edges"
cell_offset = 0.5
strides = 8
landmarks = 2
""",
    "detr": """
scores = "logits"
boxes = "boxes"
activation = "sigmoid"
top_k = 1000
""",
    "yolo_v1": """
predictions = "vector"
side = 10
boxes_per_cell = 1
classes = {classes}
""",
}
_RESIZE = {
    "ssd": "stretch",
    "centernet": "affine",
    "yolo": "letterbox",
    "faster_rcnn": "short_side",
    "dense": "letterbox",
    "detr": "stretch",
    "yolo_v1": "darknet",
}


def photo(seed: int, width: int = 640, height: int = 480) -> Array:
    """Soft blotches of colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def write(family: str, folder: Path, classes: int = 80) -> Path:
    """Write the backbone and its recipe, and return the recipe's path."""
    random, builder = np.random.default_rng(0), Builder()

    def conv(
        x: Tensor, channels: int, gain: float, bias: Array | float = 0, stride: int = 1
    ) -> Tensor:
        weights = random.normal(0, 1, (channels, x.shape[1] or 0, 3, 3))
        weights *= gain / np.sqrt(weights[0].size)
        return x.apply(
            "Conv", weights, np.zeros(channels) + bias, pads=[1] * 4, strides=[stride] * 2
        )

    def table(x: Tensor, channels: int, gain: float, bias: Array | float = 0) -> Tensor:
        """[N, 100, channels], whatever the input's size."""
        sizes = builder.vector([x.size(0), _WIDTH, 10, 10])
        cells = x.apply("Resize", None, None, sizes, mode="linear").declare((None, _WIDTH, 10, 10))
        return (
            conv(cells, channels, gain, bias).reshape(x.size(0), channels, 100).transpose(0, 2, 1)
        )

    features = builder.input("input", np.float32, ["N", 3, "H", "W"])
    for _ in range(3):
        features = conv(features, _WIDTH, 1.7, stride=2).apply("Relu")
    if family == "ssd":
        conf = conv(features, 6 * (classes + 1), 1.05, -9).apply("Sigmoid")
        outputs = {"conf": conf, "loc": conv(features, 6 * 4, 1)}
    elif family == "centernet":
        outputs = {"hm": conv(features, classes, 0.8, -8), "wh": conv(features, 2, 0.3, 1.5)}
    elif family == "yolo":
        bias = np.tile([0, 0, -1, -1, -2] + [-4] * classes, 2)
        outputs = {"map": conv(features, len(bias), 0.72, bias)}
    elif family == "dense":
        bias = np.array([2] * 4 + [-5] * classes + [0] * 4)
        outputs = {"map": conv(features, len(bias), 0.6, bias)}
    elif family == "detr":
        boxes = table(features, 4, 0.5, np.array([0, 0, -1, -1])).apply("Sigmoid")
        outputs = {"logits": table(features, classes, 1.2, -4.5), "boxes": boxes}
    elif family == "yolo_v1":
        parts = [table(features, *part) for part in ((classes, 1.2, -4.5), (1, 1, 1), (4, 0.5))]
        outputs = {"vector": ops.concat([p.apply("Sigmoid").apply("Flatten") for p in parts], 1)}
    else:
        pooled = builder.input("pooled", np.float32, ["R", _WIDTH, 3, 3]).apply("Flatten")
        outputs = {
            "features": features,
            "objectness": conv(features, 6, 1),
            "moves": conv(features, 24, 0.2),
            "cls": pooled.apply("MatMul", random.normal(0, 0.08, (_WIDTH * 9, classes + 1))),
            "bbox": pooled.apply(
                "MatMul", random.normal(0, 0.005, (_WIDTH * 9, 4 * (classes + 1)))
            ),
        }
    onnx.save(builder.export(outputs), folder / f"{family}.onnx")
    recipe = folder / f"{family}.toml"
    head = _HEADS[family].replace("{classes}", str(classes))
    recipe.write_text(_RECIPE.format(family=family, resize=_RESIZE[family]) + head)
    return recipe
