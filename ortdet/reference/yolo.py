"""Darknet's `get_network_boxes` for [region], [yolo] and [Gaussian_yolo], and its suppression."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from ortdet.reference import common
from ortdet.reference.common import Array, Found, Geometry, Heads

if TYPE_CHECKING:
    from ortdet.heads.yolo import Yolo, YoloLevel
    from ortdet.recipe.schema import Select


def detect(head: Yolo, select: Select, heads: Heads, geometry: Geometry) -> Found:
    maps = heads.read([level.map for level in head.levels])
    decoded = [
        _decode(head, level, _channels_first(feature_map, head.layout), geometry)
        for level, feature_map in zip(head.levels, maps, strict=True)
    ]
    boxes, objectness, certainty, values = (np.concatenate(p) for p in zip(*decoded, strict=True))
    passing = objectness > np.float32(select.score)
    boxes, objectness, certainty, values = (
        array[passing] for array in (boxes, objectness, certainty, values)
    )
    if head.objectness_only:
        scores = (objectness * certainty)[:, None]
    elif not head.tree:
        probabilities = common.activate(values, head.class_activation or head.activation)
        scores = objectness[:, None] * probabilities * certainty[:, None]
    elif head.use_class_map:
        scores = objectness[:, None] * tree_probabilities(values, head.tree)[:, head.class_map]
    else:
        scores = np.full_like(values, -np.inf)
        for box, probabilities in enumerate(tree_probabilities(values, head.tree)):
            scores[box, tree_label(probabilities, head.tree, head.hier_thresh)] = objectness[box]
    if head.best_class_only:
        scores = common.keep_best_class(scores)
    found = finish(boxes, objectness, scores, select, geometry)
    return Found(found.rows, np.flatnonzero(passing)[found.indices])


def finish(
    boxes: Array, objectness: Array, scores: Array, select: Select, geometry: Geometry
) -> Found:
    """The detections among boxes [P, 4] with their objectness [P] and scores [P, classes]."""
    winners = np.arange(len(boxes))
    if select.nms == "objectness":
        ranked = common.best_first(objectness, -np.inf)
        winners = np.sort(ranked[common.nms(boxes[ranked], select.iou)])
        boxes, scores = boxes[winners], scores[winners]
        select = select.model_copy(update={"nms": "none"})
    best = common.best_first(scores, select.score)
    box, label = np.divmod(best, scores.shape[1])
    # Darknet suppresses on fractions of the photo, which only DIoU can tell from pixels.
    unit = np.ones(4, np.float32)
    if select.nms == "diou":
        unit[:] = np.multiply(geometry.photo_size * 2, geometry.zoom * 2)
    rows, kept = common.finish(boxes[box] / unit, scores[box, label], label, select)
    rows[:, :4] *= unit
    return Found(rows, winners[box[kept]])


def tree_probabilities(logits: Array, parents: Sequence[int]) -> Array:
    """Each node's absolute probability [P, nodes]."""
    probabilities = np.empty_like(logits)
    for parent, nodes in _groups(parents):
        above = 1 if parent < 0 else probabilities[:, [parent]]
        probabilities[:, nodes] = common.activate(logits[:, nodes], "softmax") * above
    return probabilities


def tree_label(probabilities: Array, parents: Sequence[int], threshold: float) -> int:
    """pjreddie's `hierarchy_top_prediction`."""
    groups = _groups(parents)
    children = dict(groups)
    nodes, label, certainty = groups[0][1], None, np.float32(1)
    while True:
        candidates = np.nan_to_num(probabilities[nodes])
        best = nodes[candidates.argmax()]
        certainty *= candidates.max()
        if not certainty > np.float32(threshold):
            return best if label is None else label
        if best not in children:
            return best
        nodes, label = children[best], best


def _groups(parents: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Each run of nodes that share a parent."""
    runs = groupby(range(len(parents)), key=parents.__getitem__)
    return [(parent, list(nodes)) for parent, nodes in runs]


def _channels_first(feature_map: Array, layout: str) -> Array:
    if layout == "nahwc":
        return feature_map.transpose(0, 3, 1, 2).reshape(-1, *feature_map.shape[1:3])
    return common.channels_first(feature_map, layout)


def _decode(
    head: Yolo, level: YoloLevel, feature_map: Array, geometry: Geometry
) -> tuple[Array, Array, Array, Array]:
    """Boxes, objectness, certainty and raw class values, by anchor, row and column."""
    height, width = feature_map.shape[1:]
    fields = feature_map.reshape(len(level.anchors), -1, height, width).swapaxes(0, 1)
    squashed = common.activate(fields[:8], head.box_activation or head.activation)
    step = 2 if head.gaussian else 1
    x, y, w, h = range(0, 4 * step, step)
    objectness, values = fields[4 * step], fields[4 * step + 1 :]
    certainty = 1 - squashed[1::2].mean(axis=0) if head.gaussian else np.ones_like(objectness)

    stride_x = level.stride or geometry.input_size[0] / width
    stride_y = level.stride or geometry.input_size[1] / height
    row, column = np.indices((height, width), np.float32)
    scale = level.scale_x_y
    centre_x = (column + (squashed[x] * scale - (scale - 1) / 2)) * stride_x
    centre_y = (row + (squashed[y] * scale - (scale - 1) / 2)) * stride_y
    sizes = np.exp(fields[[w, h]]) if head.size_coding == "log" else 4 * squashed[[w, h]] ** 2
    box_w, box_h = sizes * np.array(level.anchors, np.float32).T[:, :, None, None]
    if head.anchor_units == "cells":
        box_w, box_h = box_w * stride_x, box_h * stride_y
    sides = [centre_x - box_w / 2, centre_y - box_h / 2, centre_x + box_w / 2, centre_y + box_h / 2]
    return (
        np.stack(sides, axis=-1).reshape(-1, 4),
        common.activate(objectness, head.activation).ravel(),
        certainty.ravel(),
        values.reshape(len(values), -1).T,
    )
