"""RoiAlign as two matrix products. The CPU kernel samples each channel apart, with no vectors."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ortdet.graph import ops
from ortdet.graph.builder import Step
from ortdet.graph.tensor import Tensor
from ortdet.optimise.editor import Editor

# The products' cost grows with the map, and passes the operator's at about this many cells.
_MOST_CELLS = 2500
# RoIs pooled at a time, so that the first product stays in the cache.
_CHUNK = 8


def align_by_products(editor: Editor) -> None:
    for node in editor.nodes("RoiAlign", scope="ortdet/"):
        channels, [old] = editor.channels(node.inputs[0]), node.outputs
        if channels and 0 < editor.cells(node.inputs[0]) <= _MOST_CELLS:
            pool = partial(_align_any, channels=channels, settings=node.attrs)
            editor.replace(old, editor.build(pool, node.inputs, like=old))


def _align_any(
    features: Tensor, corners: Tensor, images: Tensor, channels: int, settings: Mapping[str, Any]
) -> Tensor:
    features, corners = features.declare((None, channels, None, None)), corners.declare((None, 4))
    return align(features, corners, images, settings)


def align(features: Tensor, corners: Tensor, images: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """An average over a grid of bilinear samples is one weighting of rows and one of columns."""
    channels, height, width = (features.size(axis) for axis in (1, 2, 3))
    tall, wide, count = settings["output_height"], settings["output_width"], corners.size()
    # Whole chunks, and at least one; the spare RoIs are empty ones in the last image.
    chunks = count // _CHUNK + 1
    spare = chunks * _CHUNK - count
    corners = ops.concat([corners, ops.full(corners.like(0), spare, 4)])
    images = ops.concat([images, ops.expand(features.size() - 1, spare)]).reshape(chunks, _CHUNK)
    left, top, right, bottom = ops.split(corners * settings["spatial_scale"], [1] * 4)
    down = _weights(top, bottom, tall, height, settings).reshape(chunks, _CHUNK, tall, 1, height)
    across = _weights(left, right, wide, width, settings).reshape(chunks, _CHUNK, 1, wide, width)
    cells = features.transpose(0, 2, 3, 1)

    def pool(chunk: Tensor) -> Step:
        own = images.take(chunk.reshape())
        low, high = ops.reduce_min(own, keep=True), ops.reduce_max(own, keep=True) + 1
        inside = own.unsqueeze(1).equals(ops.arange(high - low) + low).cast(np.float32)
        rows = down.take(chunk.reshape()) * inside.unsqueeze(1, 3)
        maps = cells[low:high].reshape((high - low) * height, width * channels)
        lines = rows.reshape(_CHUNK * tall, -1).apply("MatMul", maps)
        bins = across.take(chunk.reshape()).apply(
            "MatMul", lines.reshape(_CHUNK, tall, width, channels)
        )
        return Step(emit=[bins])

    [pooled] = features.builder.loop(pool, times=chunks)
    return pooled.reshape(-1, tall, wide, channels)[:count].transpose(0, 3, 1, 2)


def _weights(
    start: Tensor, end: Tensor, bins: int, cells: Tensor, settings: Mapping[str, Any]
) -> Tensor:
    """[R, bins, cells] along one axis, for RoIs from `start` [R, 1] to `end`."""
    if settings["coordinate_transformation_mode"] == "half_pixel":
        start, end = start - 0.5, end - 0.5
        length = end - start
    else:
        length = ops.maximum(end - start, 1)
    start, step = start.unsqueeze(2), (length / bins).unsqueeze(2)
    fixed = settings["sampling_ratio"]
    samples = step * 0 + fixed if fixed else ops.ceil(step)
    divisor = ops.maximum(samples, 1)
    sample = ops.arange(ops.reduce_max(divisor.flat(), keep=True).cast(np.int64)).cast(np.float32)
    position = start + np.arange(bins)[:, None] * step + (sample + 0.5) * step / divisor
    size = cells.cast(np.float32)
    counted = (sample < samples) & (position >= -1) & (position <= size)
    distance = ops.clamp(position, 0, size - 1).unsqueeze(3) - ops.arange(cells).cast(np.float32)
    tents = (1 - distance.apply("Abs")).apply("Relu")
    return (counted.cast(np.float32) / divisor).unsqueeze(2).apply("MatMul", tents).squeeze(2)
