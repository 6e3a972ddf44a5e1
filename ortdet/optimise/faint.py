"""Dropping the channels that training has switched off.

Weight decay leaves many networks with channels whose weights are nearly zero. One goes only if the
weights alone prove that, on every input, it changes the next convolution by less than rounding.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from ortdet.optimise.conv import BLOCK, Conv, in_blocks
from ortdet.optimise.editor import Array, Editor, scalar

# The share of a sum's terms that may go. Adding 16 of them in float32 can already lose as much.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class _Reach:
    """By channel: each value is within `gain` * (|weights| . |input|) + `slack` of `level`."""

    level: Array
    gain: Array
    slack: Array


def drop_faint_channels(editor: Editor) -> None:
    for node in editor.nodes("Conv"):
        first = Conv.of(editor, node)
        if not first or not first.dense or first.outputs <= BLOCK:
            continue
        reach = _Reach(first.bias.astype(np.float64), np.ones(1), np.zeros(1))
        steps, [tensor] = [], node.outputs
        while len(readers := editor.readers(tensor)) == 1 and (
            further := _through(editor, readers[0], reach)
        ):
            steps.append(readers[0])
            reach, [tensor] = further, readers[0].outputs
        ends = [conv for reader in readers if (conv := Conv.of(editor, reader)) and conv.dense]
        if not ends or len(ends) < len(readers) or not (gone := _faint(first, reach, ends)).size:
            continue

        kept = np.delete(np.arange(first.outputs), gone)
        x = first.writing(kept).emit(editor)
        for step in steps:
            conv = Conv.of(editor, step)
            x = conv.writing(kept).on(x).emit(editor) if conv else editor.like(step, x)
        for reader, end in zip(readers, ends, strict=True):
            steady = end.weights[:, gone].sum(axis=(2, 3)) @ reach.level[gone]
            narrower = replace(end, weights=end.weights[:, kept], bias=end.bias + steady)
            editor.name_after(reader)
            editor.replace(reader.outputs[0], narrower.on(x).emit(editor))


def _through(editor: Editor, node: gs.Node, reach: _Reach) -> _Reach | None:
    """After a step that works on each channel alone and, a convolution aside, widens no gap."""
    if not editor.owns(node) or len(node.outputs) > 1:
        return None
    if (conv := Conv.of(editor, node)) and conv.depthwise:
        gain = np.abs(conv.weights).sum(axis=(1, 2, 3), dtype=np.float64)
        slack = gain * (reach.slack + np.abs(reach.level))
        return _Reach(conv.bias.astype(np.float64), gain * reach.gain, slack)
    if node.op == "Relu":
        return replace(reach, level=reach.level.clip(min=0))
    if node.op == "LeakyRelu" and 0 <= (slope := node.attrs.get("alpha", 0.01)) <= 1:
        return replace(reach, level=np.maximum(reach.level, slope * reach.level))
    if node.op == "Clip":
        bounds = [value for x in node.inputs[1:] if (value := scalar(x)) is not None]
        if len(bounds) == 2:
            return replace(reach, level=reach.level.clip(bounds[0], bounds[1]))
    return reach if node.op == "MaxPool" else None


def _faint(first: Conv, reach: _Reach, ends: list[Conv]) -> Array:
    """As many channels as can go, such that whole blocks are left."""
    # Column by column, since one input may be far larger than another. The last is the constant.
    sizes = reach.gain[:, None] * np.abs(first.weights).sum(axis=(2, 3))
    whole = reach.slack + np.abs(reach.level)
    # A level moves into the bias, unless zero padding makes it differ at the border.
    varying = reach.slack + np.abs(reach.level) * any(not end.unpadded for end in ends)
    terms, lost = (np.column_stack([sizes, last]) for last in (whole, varying))
    uses = np.vstack([np.abs(end.weights).sum(axis=(2, 3)) for end in ends])
    # A channel with huge weights may never fire, so none counts for more than a usual one.
    totals = uses.sum(axis=0) * terms.sum(axis=1)
    usual = np.quantile(totals, 0.75)
    terms = (
        terms * np.divide(usual, totals, out=np.ones_like(totals), where=totals > usual)[:, None]
    )
    strength = uses.sum(axis=0) * lost.sum(axis=1)
    order = np.argsort(strength, kind="stable")
    most = (np.cumsum(strength[order]) <= _NEGLIGIBLE * uses.sum(axis=0) @ terms.sum(axis=1)).sum()
    for left in range(max(in_blocks(first.outputs - most), BLOCK), first.outputs, BLOCK):
        gone = order[: first.outputs - left]
        if (uses[:, gone] @ lost[gone] <= _NEGLIGIBLE * (uses @ terms)).all():
            return gone
    return order[:0]
