"""The post-processing of DETR and RT-DETR."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ortdet.reference import common
from ortdet.reference.common import Found, Geometry, Heads

if TYPE_CHECKING:
    from ortdet.heads.detr import Detr
    from ortdet.recipe.schema import Select


def detect(head: Detr, select: Select, heads: Heads, geometry: Geometry) -> Found:
    logits, boxes = heads.read([head.scores, head.boxes])
    scores = common.activate(logits, head.activation)
    is_detr = head.activation == "softmax"
    if is_detr if head.no_object is None else head.no_object:
        logits, scores = logits[:, :-1], scores[:, :-1]
    if is_detr if head.best_class_only is None else head.best_class_only:
        scores = np.where(common.best_classes(logits), scores, -np.inf)
    count = len(scores) if head.top_k is None else head.top_k or None
    query, label = np.divmod(common.best_first(scores, select.score)[:count], scores.shape[1])
    centre, size = boxes[query, :2], boxes[query, 2:]
    corners = np.hstack([centre - size / 2, centre + size / 2])
    corners *= np.array(geometry.input_size * 2, np.float32)
    rows, kept = common.finish(corners, scores[query, label], label, select)
    extras = {key: heads.read([name])[0][query[kept]] for key, name in head.extras.items()}
    return Found(rows, query[kept], extras=extras)
