"""Darknet's `get_detection_detections`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ortdet.reference import common, yolo
from ortdet.reference.common import Found, Geometry, Heads

if TYPE_CHECKING:
    from ortdet.heads.yolo_v1 import YoloV1
    from ortdet.recipe.schema import Select


def detect(head: YoloV1, select: Select, heads: Heads, geometry: Geometry) -> Found:
    cells, per_cell = head.side**2, head.boxes_per_cell
    vector = heads.read([head.predictions])[0].ravel()
    values, objectness, coordinates = np.split(
        vector, [cells * head.classes, cells * (head.classes + per_cell)]
    )
    cell = np.arange(cells * per_cell) // per_cell
    probabilities = common.activate(values.reshape(cells, -1), head.class_activation)[cell]
    row, column = (index.astype(np.float32) for index in np.divmod(cell, head.side))
    x, y, w, h = coordinates.reshape(-1, 4).T
    if head.size_coding == "sqrt":
        w, h = w**2, h**2
    width, height = geometry.input_size
    x, y = (column + x) / head.side * width, (row + y) / head.side * height
    w, h = w * width, h * height
    boxes = np.column_stack([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    scores = objectness[:, None] * probabilities
    # `do_nms_obj` sets aside the boxes whose objectness is zero.
    objectness = np.where(objectness == 0, -np.inf, objectness)
    return yolo.finish(boxes, objectness, scores, select, geometry)
