"""py-faster-rcnn's proposal layer and `im_detect`, as Detectron and torchvision vary them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ortdet.reference import common, roi
from ortdet.reference.common import Array, Found, Geometry, Heads

if TYPE_CHECKING:
    from ortdet.graph.proposals import BoxCoding, Proposal
    from ortdet.heads.faster_rcnn import FasterRcnn, RoiStage
    from ortdet.recipe.schema import Select


def detect(head: FasterRcnn, select: Select, heads: Heads, geometry: Geometry) -> Found:
    if head.roi is None:
        boxes, scores, levels, anchors = _ranked(head, heads, geometry)
        above = scores > np.float32(select.score)
        plus = head.coding.pixel_offset
        rows, kept = common.finish(
            boxes[above], scores[above], levels[above], select, pixel_offset=plus
        )
        rows[:, 5] = 0
        return Found(rows, anchors[above][kept])
    rois = proposals(head, heads, geometry)
    if len(rois) == 0:
        extras = dict.fromkeys(head.roi.extras, np.zeros((0, 0)))
        return Found(np.zeros((0, 6), np.float32), np.zeros(0, np.int64), extras=extras)
    assert heads.second_stage is not None
    feeds = _roi_head_inputs(head, rois, heads)
    class_scores, deltas, *others = heads.second_stage(feeds, head.roi.outputs)
    rows, source = classify(head, select, rois, class_scores, deltas, geometry)
    values = (other.reshape(len(rois), -1)[source] for other in others)
    return Found(rows, source, extras=dict(zip(head.roi.extras, values, strict=True)))


def proposals(head: FasterRcnn, heads: Heads, geometry: Geometry) -> Array:
    """The RoIs [R, 4] that the second stage is given."""
    layer = head.proposal
    boxes, scores, levels, _ = _ranked(head, heads, geometry)
    least = -np.inf if layer.score_thresh is None else layer.score_thresh
    kept: list[int] = []
    for level in np.unique(levels):
        own = np.flatnonzero((levels == level) & (scores >= np.float32(least)))
        kept.extend(own[common.nms(boxes[own], layer.nms_thresh, head.coding.pixel_offset)])
    rois: Array = boxes[sorted(kept)[: layer.post_nms_topn]]
    return rois


def generate_anchors(layer: Proposal) -> Array:
    if layer.anchors:
        return np.array(layer.anchors, np.float32)

    def nearest(value: float) -> float:
        return float(np.round(value) if layer.anchor_rounding == "half_even" else int(value + 0.5))

    centre, anchors = 0.5 * (layer.base_size - 1), []
    for ratio in layer.ratios:
        width = nearest((layer.base_size * layer.base_size / ratio) ** 0.5)
        height = nearest(width * ratio)
        for scale in layer.scales:
            dx, dy = 0.5 * (width * scale - 1), 0.5 * (height * scale - 1)
            anchors.append([centre - dx, centre - dy, centre + dx, centre + dy])
    return np.array(anchors, np.float32)


def transform(
    boxes: Array, deltas: Array, coding: BoxCoding, size: tuple[int, int] | None
) -> Array:
    """`bbox_transform_inv`, then `clip_boxes` if a size is given."""
    plus = coding.pixel_offset
    widths, heights = boxes[:, 2] - boxes[:, 0] + plus, boxes[:, 3] - boxes[:, 1] + plus
    dx, dy, dw, dh = deltas.T
    if coding.max_log_size is not None:
        dw, dh = np.minimum(dw, coding.max_log_size), np.minimum(dh, coding.max_log_size)
    x = dx * widths + (boxes[:, 0] + 0.5 * widths)
    y = dy * heights + (boxes[:, 1] + 0.5 * heights)
    w, h = np.exp(dw) * widths, np.exp(dh) * heights
    less = plus if coding.inclusive_corner else 0
    moved = np.column_stack([x - 0.5 * w, y - 0.5 * h, x + 0.5 * w - less, y + 0.5 * h - less])
    if size is None:
        return moved
    clipped: Array = moved.clip(0, np.array(size * 2, np.float32) - plus)
    return clipped


def _ranked(head: FasterRcnn, heads: Heads, geometry: Geometry) -> tuple[Array, ...]:
    """The boxes that enter suppression, best first, with their scores, levels and anchors."""
    found, first = [], 0
    for level in range(len(head.proposal.scores)):
        boxes, scores, order = _of_level(head, level, heads, geometry)
        found.append((boxes[order], scores[order], np.full(len(order), level), first + order))
        first += len(scores)
    columns = [np.concatenate(parts) for parts in zip(*found, strict=True)]
    order = common.best_first(columns[1], -np.inf)
    return tuple(column[order] for column in columns)


def _of_level(
    head: FasterRcnn, index: int, heads: Heads, geometry: Geometry
) -> tuple[Array, Array, Array]:
    """Each anchor's box and score, and the anchors that go on, best first."""
    layer = head.proposal
    maps = heads.read([layer.scores[index], layer.deltas[index]])
    scores, deltas = (common.channels_first(m, layer.layout) for m in maps)
    _, rows, columns = scores.shape
    anchors, stride = generate_anchors(layer), np.array(layer.feat_stride)
    if layer.levels:
        level = layer.levels[index]
        anchors = np.array(level.anchors, np.float32)
        whole = np.array(geometry.input_size) // [columns, rows]
        stride = np.tile(whole, 2) if level.stride == "whole" else np.array(level.stride)
    pairs = common.activate(
        scores.reshape(-1, len(anchors), rows, columns), layer.activation, axis=0
    )
    x, y = np.meshgrid(np.arange(columns), np.arange(rows))
    shifts = (np.stack([x, y, x, y], axis=-1) * stride).astype(np.float32)
    placed = shifts[:, :, None] + anchors
    deltas = deltas.transpose(1, 2, 0).reshape(placed.shape)
    # The order only breaks ties, which the pyramid models leave to an unstable sort.
    axes = (2, 0, 1, 3) if layer.levels else (0, 1, 2, 3)
    placed, deltas = (part.transpose(axes).reshape(-1, 4) for part in (placed, deltas))
    scores = pairs[-1].transpose(1, 2, 0).transpose(axes[:3]).ravel()
    boxes = transform(placed, deltas, head.coding, geometry.far_corner)

    sides = boxes[:, 2:] - boxes[:, :2] + head.coding.pixel_offset
    zoom = np.array(geometry.zoom if layer.min_size_in == "photo" else 1, np.float32)
    large = (sides >= zoom * layer.min_size).all(axis=1)
    order = common.best_first(scores, -np.inf)
    if layer.min_size_after_topn:
        order = order[: layer.pre_nms_topn]
    order = order[large[order]][: layer.pre_nms_topn]
    return boxes, scores, order


def classify(
    head: FasterRcnn, select: Select, rois: Array, scores: Array, deltas: Array, geometry: Geometry
) -> tuple[Array, Array]:
    """The last stage: rows in input pixels, and which of the RoIs [R, 4] each came from."""
    stage = head.roi
    assert stage is not None
    scores = common.activate(scores.reshape(len(rois), -1), stage.activation)
    deltas = deltas.reshape(len(rois), -1, 4) / np.array(stage.delta_weights, np.float32)
    row, label = np.divmod(common.best_first(scores, select.score), scores.shape[1])
    row, label = (part[label != stage.background_label_id] for part in (row, label))
    own = deltas[row, label if deltas.shape[1] == scores.shape[1] else -1]
    if stage.decode_in == "photo":
        anchors, size = geometry.to_photo(rois[row]), geometry.photo_size
    else:
        anchors, size = rois[row], geometry.far_corner
    boxes = transform(anchors, own, head.coding, size if stage.clip_before_nms else None)
    if stage.suppress_in != stage.decode_in:
        boxes = geometry.to_input(boxes) if stage.decode_in == "photo" else geometry.to_photo(boxes)
    plus = head.coding.pixel_offset
    if stage.min_size is not None:
        large = (boxes[:, 2:] - boxes[:, :2] + plus >= np.float32(stage.min_size)).all(axis=1)
        boxes, row, label = boxes[large], row[large], label[large]
    rows, kept = common.finish(
        boxes, scores[row, label], label, select, top_k_per_class=stage.top_k, pixel_offset=plus
    )
    if stage.suppress_in == "photo":
        rows[:, :4] = geometry.to_input(rows[:, :4])
    return rows, row[kept]


def _roi_head_inputs(head: FasterRcnn, rois: Array, heads: Heads) -> dict[str, Array]:
    stage, layer = head.roi, head.proposal
    assert stage is not None
    maps = heads.read(stage.features) if stage.features else []
    if stage.pooling == "network":
        feeds = {stage.input: np.pad(rois, [(0, 0), (1, 0)])}
        if stage.features:
            feeds[stage.features_input or stage.features[0]] = maps[0][None]
        return feeds
    scales = np.array(stage.spatial_scale or [1 / layer.feat_stride], np.float32)
    # Equation 1 of the FPN paper.
    side = np.sqrt((rois[:, 2:] - rois[:, :2] + head.coding.pixel_offset).prod(axis=1).clip(0))
    wanted = np.floor(stage.canonical_level + np.log2(side / stage.canonical_size) + 1e-6)
    levels = np.nan_to_num(wanted + np.log2(scales[0])).clip(0, len(maps) - 1).astype(int)
    pooled = np.stack(
        [
            _pool(stage, common.channels_first(maps[level], layer.layout), box * scales[level])
            for box, level in zip(rois, levels, strict=True)
        ]
    )
    return {stage.input: pooled.transpose(0, 2, 3, 1) if layer.layout == "nhwc" else pooled}


def _pool(stage: RoiStage, features: Array, box: Array) -> Array:
    if stage.pooling == "max":
        return roi.max_pool(features, box, stage.pooled_size)
    return roi.align(features, box, stage.pooled_size, stage.sampling_ratio, stage.half_pixel)
