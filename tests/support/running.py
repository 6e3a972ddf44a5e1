"""Running converted files in a bare session, and comparing their rows."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

REPOSITORY = Path(__file__).parents[2]
CORE_OUTPUTS = ["num_detections", "detection_boxes", "detection_scores", "detection_classes"]


def session(model):
    """A stock CPU session for a ModelProto, a `Converted` or a path."""
    model = getattr(model, "model", model)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def all_outputs(runner, feeds, **thresholds):
    overrides = {name: np.float32([value]) for name, value in thresholds.items()}
    names = [output.name for output in runner.get_outputs()]
    return dict(zip(names, runner.run(names, {**feeds, **overrides}), strict=True))


def rows(runner, feeds, **thresholds):
    return checked_rows(all_outputs(runner, feeds, **thresholds))


def checked_rows(outputs):
    """Each image's rows [n, 6], after checking the outputs against the file contract."""
    counts, boxes, scores, classes = (outputs[name] for name in CORE_OUTPUTS)
    assert [a.dtype for a in (counts, boxes, scores, classes)] == ["i4", "f4", "f4", "i4"]
    assert counts.shape == (len(scores), 1)
    assert boxes.shape == (*scores.shape, 4)
    table = np.dstack([boxes, scores, classes.astype(np.float32)])
    for image, [count] in zip(table, counts, strict=True):
        assert not image[count:].any(), "spare rows are zero"
        assert (image[1:count, 4] <= image[: max(count - 1, 0), 4]).all(), "scores fall"
    return [image[:count] for image, [count] in zip(table, counts, strict=True)]


def assert_same_rows(actual, expected, pixels=2e-3, score=1e-6):
    """The same detections. Only rows whose scores are within `score` may swap places."""
    expected = np.asarray(expected, np.float32).reshape(-1, 6)
    assert len(actual) == len(expected)
    tolerance = [pixels] * 4 + [score, 0]
    with np.errstate(invalid="ignore"):
        in_place = np.isclose(actual, expected, rtol=1e-6, atol=tolerance, equal_nan=True).all(
            axis=1
        )
        spare = list(actual[~in_place])
        for row in expected[~in_place]:
            close = np.isclose(spare, row, rtol=1e-6, atol=tolerance, equal_nan=True).all(axis=1)
            assert close.any(), f"no row is {row}; the first without a partner is {spare[0]}"
            del spare[close.argmax()]


def expected_rows(corpus, name):
    """The corpus's reference rows by photo path."""
    images = json.loads((corpus / "expected" / f"{name}.json").read_text())["images"]
    return {
        corpus / "photos" / photo: np.float32(found).reshape(-1, 6)
        for photo, found in images.items()
    }
