"""Seeded random weights for a Darknet cfg, for tests and benchmarks."""

from math import prod
from pathlib import Path

import numpy as np

from ortdet.importers.darknet.heads import HEADS
from ortdet.importers.darknet.plan import read_plan

# These keep the signal's strength about level through a hundred layers.
_GAINS = {"linear": 1.0, "logistic": 1.0, "mish": 1.4, "swish": 1.5}
_RECTIFIER_GAIN = 1.35
_RESIDUAL_GAIN = 0.3
# As in a trained model, few boxes hold an object.
_OBJECTNESS_BIAS = -4


def write_random_weights(
    cfg: Path, path: Path, seed: int = 0, minor_version: int = 2, head_gain: float = 2
) -> Path:
    """A `minor_version` below 2 gives the older, shorter header."""
    plan, random = read_plan(cfg), np.random.default_rng(seed)
    kinds = [section.kind for section in plan.sections]
    with path.open("wb") as file:
        file.write(np.array([0, minor_version, 0], "<i4").tobytes())
        file.write(bytes(8 if minor_version >= 2 else 4))
        for index, step in plan.steps.items():
            gain = _GAINS.get(step.activation, _RECTIFIER_GAIN)
            following = "".join(kinds[index + 1 : index + 2])
            gain *= (
                _RESIDUAL_GAIN
                if following == "shortcut"
                else head_gain
                if following in HEADS
                else 1
            )
            for name, shape in step.arrays.items():
                # Uniform, with a deviation of 1.
                values = random.random(shape, np.float32)
                values -= 0.5
                values *= 12**0.5
                if name == "weights":
                    inputs = shape[-1] if kinds[index] == "local" else prod(shape[1:])
                    values *= gain / inputs**0.5
                else:
                    values = values * 0.1 + (name in ("scale", "variance"))
                if name == "bias" and following in ("yolo", "Gaussian_yolo"):
                    objectness = 4 if following == "yolo" else 8
                    values[objectness :: objectness + 1 + plan.heads.classes] += _OBJECTNESS_BIAS
                values.astype("<f4", copy=False).tofile(file)
    return path
