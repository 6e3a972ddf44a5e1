"""Post-processing on its own: build it for given head tensors, and hold it to the reference."""

import numpy as np
import pytest

from benchmarks.scenes import Shapes, build, recipe_for
from ortdet import reference
from ortdet.reference.common import Geometry, Heads
from ortdet.tools.verification.rows import Tolerance
from ortdet.tools.verification.stages import in_extras
from tests.support.running import (
    CORE_OUTPUTS,
    all_outputs,
    assert_same_rows,
    checked_rows,
    rows,
    session,
)

__all__ = ["Shapes", "build", "recipe_for"]


def run(recipe, tensors, **thresholds):
    runner = session(build(recipe, tensors))
    feeds = {entry.name: tensors[entry.name] for entry in runner.get_inputs()}
    return rows(runner, feeds, **thresholds)


def expected(recipe, tensors):
    """The NumPy reference's rows for each image."""
    return [found for found, _ in with_extras(recipe, tensors)]


def with_extras(recipe, tensors, roi_head=None, scale=1):
    geometry = Geometry.without_photo(recipe.image.size, scale)
    return [
        reference.detect_with_extras(
            recipe, Heads(lambda names, i=i: [tensors[n][i] for n in names], roi_head), geometry
        )
        for i in range(len(next(iter(tensors.values()))))
    ]


def in_form(recipe, **export):
    return recipe.model_copy(update={"export": recipe.export.model_copy(update=export)})


def assert_equals_reference(recipe, tensors):
    """Gives the rows, so that a test can also check that its scene was not trivial."""
    tensors = {name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()}
    wanted = with_extras(in_form(recipe, indices=True), tensors)
    return assert_every_form_gives(wanted, recipe, lambda r: build(r, tensors), tensors)


def assert_every_form_gives(wanted, recipe, build_model, tensors, thresholds=None, **tolerance):
    """Check the CPU and CUDA targets, and each image that a small budget does not give up on.

    `wanted` is what `with_extras` gives for the recipe with indices.
    """
    for export in ({"target": "cuda", "budget": 24}, {"target": "cuda"}, {}):
        runner = session(build_model(in_form(recipe, indices=True, **export)))
        feeds = {entry.name: tensors[entry.name] for entry in runner.get_inputs()}
        feeds |= {name: np.float32([value]) for name, value in (thresholds or {}).items()}
        outputs = all_outputs(runner, feeds)
        found = checked_rows(outputs)
        exceeded = outputs.pop("budget_exceeded", [False] * len(found))
        for image, (actual, own) in enumerate(zip(found, wanted, strict=True)):
            if not exceeded[image]:
                assert_same_rows(actual, own[0], **tolerance)
                extras = {n: a[image] for n, a in outputs.items() if n not in CORE_OUTPUTS}
                assert in_extras((actual[:300], extras), [own], Tolerance(100)) is None
    return found


def seeds(count):
    """The first quarter runs in `make test`, and all of them in CI."""
    return [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed >= count // 4)) for seed in range(count)
    ]


def choose(random, *options):
    return options[random.integers(len(options))]


def further(*shape, seed=0):
    """Values for landmarks and extras."""
    return np.random.default_rng(seed).normal(size=shape)


def random_select(random):
    """A [select] table from across all the options."""
    return {
        "score": choose(random, -1.0, 0.0, 0.05, 0.3, 0.6),
        "nms": choose(random, "iou", "iou", "iou", "agnostic", "diou", "none"),
        "iou": choose(random, 0.0, 0.21, 0.45, 0.73, 0.91, 1.0),
        "max_detections": choose(random, 0, 1, 3, 10, 100, 2000),
        "clip": choose(random, False, True),
    }


def random_scores(random, shape, activation):
    """Raw scores, often with many ties, sometimes with NaN and infinities."""
    values = random.normal(choose(random, -4, -1, 1), 2, shape)
    if activation != "softmax" and random.random() < 0.5:
        values = np.round(values * choose(random, 1, 4)) / 4
    if activation == "none":
        values = 1 / (1 + np.exp(-values))
    if random.random() < 0.25:
        for special in (np.nan, np.inf, -np.inf):
            values[random.random(shape) < choose(random, 0, 0.01, 0.1)] = special
    return values.astype(np.float32)
