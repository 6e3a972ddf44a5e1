"""The post-processing of ultralytics' YOLOs, of YOLOX and of SCRFD: decode all, then filter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ortdet.reference import common
from ortdet.reference.common import Array, Found, Geometry, Heads

if TYPE_CHECKING:
    from ortdet.heads.dense import Dense
    from ortdet.recipe.schema import Select


def detect(head: Dense, select: Select, heads: Heads, geometry: Geometry) -> Found:
    def read(names: Sequence[str]) -> Array:
        """[locations, values]"""
        tensors = [_values_last(tensor, head.layout) for tensor in heads.read(names)]
        return np.concatenate([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])

    coded, rest = np.split(read(head.predictions or head.boxes or ()), [4 * head.bins], axis=1)
    objectness = read(head.objectness) if isinstance(head.objectness, tuple) else None
    if head.objectness is True:
        objectness, rest = rest[:, :1], rest[:, 1:]
    trailing = sum(count for count in head.extras.values() if isinstance(count, int))
    each = 3 if head.landmark_visibility else 2
    if isinstance(head.landmarks, int):
        trailing += head.landmarks * each
    values = read(head.scores) if head.scores else rest[:, : rest.shape[1] - trailing]

    scores = common.activate(values, head.activation).copy()
    if objectness is not None:
        objectness = common.activate(objectness, head.activation)
        scores = objectness if head.objectness_only else objectness * np.minimum(scores, 1)
        scores = np.where(objectness > np.float32(select.score), scores, -np.inf)
    if head.background:
        scores[:, 0] = -np.inf
    if head.best_class_only:
        scores = common.keep_best_class(scores)
    best = common.best_first(scores, select.score)[: head.top_k]
    location, label = np.divmod(best, scores.shape[1])

    boxes = _decode(head, coded, heads, geometry)[location]
    zoom = np.array(geometry.zoom * 2 if head.pixel_offset else 1, np.float32)
    rows, kept = common.finish(
        boxes / zoom, scores[location, label], label, select, pixel_offset=head.pixel_offset
    )
    rows[:, :4] *= zoom
    location, following = location[kept], rest[location[kept], rest.shape[1] - trailing :]

    def part(where: int | Sequence[str]) -> Array:
        """The next so many of the values that follow the classes, or tensors of its own."""
        nonlocal following
        if not isinstance(where, int):
            return np.asarray(read(where)[location])
        own, following = np.split(following, [where], axis=1)
        return own

    landmarks, extras = None, {}
    if head.landmarks:
        values = part(head.landmarks * each if isinstance(head.landmarks, int) else head.landmarks)
        values = values.reshape(len(values), values.shape[1] // each, each)
        landmarks = _points(head, values[..., :2], location, heads, geometry)
        if head.landmark_visibility:
            activation = "sigmoid" if head.strides else "none"
            extras["visibility"] = common.activate(values[..., 2], activation)
    extras |= {name: part(where) for name, where in head.extras.items()}
    return Found(rows, location, landmarks, extras)


def _values_last(tensor: Array, layout: str) -> Array:
    return np.moveaxis(tensor, 0, -1) if layout == "channels_first" else tensor


def _decode(head: Dense, coded: Array, heads: Heads, geometry: Geometry) -> Array:
    if head.box_coding in ("centre_size", "corners"):
        boxes = coded if head.box_coding == "corners" else _corners(coded[:, :2], coded[:, 2:])
        scale = geometry.input_size * 2 if head.box_units == "fractions" else 1
        return np.asarray(boxes * np.array(scale, np.float32))
    cells, strides = _cells(head, heads, geometry)
    if head.box_coding == "offsets":
        return _corners((coded[:, :2] + cells) * strides, np.exp(coded[:, 2:]) * strides)
    if head.bins > 1:
        weights = common.activate(coded.reshape(-1, 4, head.bins), "softmax")
        coded = weights @ np.arange(head.bins, dtype=np.float32)
    points = cells + np.float32(head.cell_offset or 0)
    return np.asarray(np.hstack([points - coded[:, :2], points + coded[:, 2:]]) * strides)


def _points(head: Dense, coded: Array, location: Array, heads: Heads, geometry: Geometry) -> Array:
    if not head.strides:
        return coded * (geometry.input_size if head.box_units == "fractions" else 1)
    cells, strides = (part[location, None] for part in _cells(head, heads, geometry))
    return np.asarray((coded * head.landmark_scale + cells) * strides)


def _corners(centres: Array, sizes: Array) -> Array:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _cells(head: Dense, heads: Heads, geometry: Geometry) -> tuple[Array, Array]:
    """Each location's column and row [P, 2], and its stride [P, 1]."""
    tensors = heads.read(head.predictions or head.boxes or ())
    width, height = geometry.input_size
    grids = [(-(-height // stride), -(-width // stride)) for stride in head.strides]
    if tensors[0].ndim == 3:
        grids = [_values_last(tensor, head.layout).shape[:2] for tensor in tensors]
    located = [
        (column, row, stride)
        for grid, stride in zip(grids, head.strides, strict=True)
        for row, column, _ in np.ndindex(*grid, head.anchors_per_cell)
    ]
    table = np.array(located, np.float32)
    return table[:, :2], table[:, 2:]
