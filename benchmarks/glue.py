"""Post-processing as a careful engineer writes it by hand: threshold first, then decode."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from benchmarks.scenes import Array
from ortdet.heads.centernet import CenterNet
from ortdet.heads.ssd import Ssd
from ortdet.heads.yolo import Yolo
from ortdet.recipe.schema import Select


def nms_rows(corners: Array, scores: Array, labels: Array, iou: float, cap: int | None) -> Array:
    """Rows [n, 6] after OpenCV's per-class NMS."""
    rectangles = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(rectangles, scores, labels.astype(np.int32), 0, iou)  # type: ignore[arg-type]
    return np.column_stack([corners, scores, labels]).take(np.asarray(kept, int)[:cap], axis=0)


def centres_and_sizes(corners: Array, size: int | tuple[int, int]) -> Array:
    """Priors in the form that `ssd` takes, from corners that are fractions of `size`."""
    near, far = corners[:, :2] * size, corners[:, 2:] * size
    return np.hstack([(near + far) / 2, far - near]).astype(np.float32)


def ssd(conf: Array, loc: Array, priors: Array, score: float, iou: float, cap: int | None) -> Array:
    """`priors` are centres and sizes [P, 4] in pixels; class 0 is the background."""
    above = conf > score
    above[:, 0] = False
    prior, label = np.divmod(np.flatnonzero(above), conf.shape[1])
    return nms_rows(_decode_priors(loc[prior], priors[prior]), conf[prior, label], label, iou, cap)


def peaks(heat: Array, floor: float, cap: int) -> tuple[Array, Array, Array]:
    """The class, row and column of the best 3 x 3 peaks above `floor`."""
    label, row, column = np.unravel_index(np.flatnonzero(heat > floor), heat.shape)
    rows = (row[:, None] + np.repeat([-1, 0, 1], 3)).clip(0, heat.shape[1] - 1)
    columns = (column[:, None] + np.tile([-1, 0, 1], 3)).clip(0, heat.shape[2] - 1)
    windows = heat[label[:, None], rows, columns]
    found = np.flatnonzero(windows[:, 4] >= windows.max(axis=1))
    best = found[np.argsort(-windows[found, 4], kind="stable")[:cap]]
    return label[best], row[best], column[best]


def centernet(hm: Array, wh: Array, reg: Array, score: float, cap: int) -> Array:
    label, row, column = peaks(hm, math.log(score / (1 - score)), cap)
    centre = np.column_stack([column, row]) + reg[:, row, column].T
    half = wh[:, row, column].T / 2
    scores = 1 / (1 + np.exp(-hm[label, row, column]))
    return np.column_stack([(centre - half) * 4, (centre + half) * 4, scores, label])


def raw_ssd(head: Ssd, select: Select, priors: Array, conf: Array, loc: Array) -> Array:
    """The network's own tensors. With one object class, softmax is the sigmoid of a difference."""
    conf, loc = conf.reshape(len(priors), -1), loc.reshape(-1, 4)
    if conf.shape[1] > 2:
        powers = np.exp(conf)
        conf = powers / powers.sum(axis=1, keepdims=True)
        return ssd(conf, loc, priors, select.score, select.iou, select.max_detections)
    if head.activation == "softmax":
        margin = conf[:, 1] - conf[:, 0]
        prior = np.flatnonzero(margin > _logit(select.score))
        scores = _sigmoid(margin[prior])
    else:
        prior = np.flatnonzero(conf[:, 1] > select.score)
        scores = conf[prior, 1]
    if head.top_k and len(prior) > head.top_k:
        best = np.argsort(-scores, kind="stable")[: head.top_k]
        prior, scores = prior[best], scores[best]
    corners = _decode_priors(loc[prior], priors[prior])
    return nms_rows(corners, scores, np.ones_like(prior), select.iou, select.max_detections)


def yolo(head: Yolo, select: Select, size: tuple[int, int], maps: Sequence[Array]) -> Array:
    """Raw maps [1, anchors * (5 + classes), h, w], screened on the objectness."""
    parts = []
    for level, raw in zip(head.levels, maps, strict=True):
        raw = raw.reshape(len(level.anchors), -1, *raw.shape[2:])
        anchor, row, column = np.nonzero(raw[:, 4] > _logit(select.score))
        if not len(anchor):
            continue
        values = raw[anchor, :, row, column]
        squashed = _sigmoid(values)
        if head.class_activation == "softmax":
            powers = np.exp(values[:, 5:])
            squashed[:, 5:] = powers / powers.sum(axis=1, keepdims=True)
        stride = np.divide(size, raw.shape[:1:-1])
        offset = squashed[:, :2] * level.scale_x_y - (level.scale_x_y - 1) / 2
        centre = (np.column_stack([column, row]) + offset) * stride
        half = np.exp(values[:, 2:4]) * np.array(level.anchors)[anchor] / 2
        half = half * stride if head.anchor_units == "cells" else half
        parts.append(np.hstack([centre - half, centre + half, squashed[:, 5:] * squashed[:, 4:5]]))
    return _label(np.vstack(parts), select.score, select.iou) if parts else np.zeros((0, 6))


def opencv_yolo(tables: Sequence[Array], size: tuple[int, int], score: float, iou: float) -> Array:
    """OpenCV's own decoded rows: centre, size, objectness, class scores."""
    table = np.vstack([part[part[:, 4] > score] for part in tables])
    centre, half = table[:, :2] * size, table[:, 2:4] * size / 2
    return _label(np.hstack([centre - half, centre + half, table[:, 5:]]), score, iou)


def activated_centernet(head: CenterNet, select: Select, *maps: Array) -> Array:
    """The corpus's two: edges at peaks, and logarithmic sizes (y first) with suppression."""
    heat, sizes = maps[0][0], maps[1][0]
    if head.size_coding == "edges":
        label, row, column = peaks(heat, select.score, select.max_detections or heat.size)
        centres = np.column_stack([column, row] * 2) * head.stride
        corners = centres + sizes[:, row, column].T * [-1, -1, 1, 1]
        return np.column_stack([corners, heat[label, row, column], label])
    row, column = np.divmod(np.flatnonzero(heat > select.score), heat.shape[2])
    centre = np.column_stack([column, row]) + maps[2][0, ::-1][:, row, column].T + 0.5
    half = np.exp(sizes[::-1, row, column].T) / 2
    corners = np.hstack([centre - half, centre + half]) * head.stride
    return nms_rows(corners, heat[0, row, column], row * 0, select.iou, select.max_detections)


def _decode_priors(offsets: Array, priors: Array) -> Array:
    centre = priors[:, :2] + offsets[:, :2] * 0.1 * priors[:, 2:]
    half = priors[:, 2:] * np.exp(offsets[:, 2:] * 0.2) / 2
    return np.hstack([centre - half, centre + half])


def _label(table: Array, score: float, iou: float) -> Array:
    """`table` holds four corners and then a score for each class."""
    box, label = np.nonzero(table[:, 4:] > score)
    return nms_rows(table[box, :4], table[box, 4 + label], label, iou, None)


def _logit(score: float) -> float:
    return math.log(score / (1 - score))


def _sigmoid(logits: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-logits)))
