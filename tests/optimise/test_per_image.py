"""A CPU file takes a batch through its backbone one image at a time, with the same results."""

import numpy as np
import onnx
import pytest

import ortdet
from benchmarks import generated
from ortdet.converter import precision
from ortdet.optimise.per_image import without_scan
from tests.support.running import session


def outputs(model, photos):
    return session(model).run(None, {model.graph.input[0].name: photos})


@pytest.mark.parametrize("fed", ["image", "tensor"])
@pytest.mark.parametrize("family", generated.FAMILIES)
def test_a_scanned_batch_equals_a_plain_one(tmp_path, monkeypatch, family, fed):
    recipe = generated.write(family, tmp_path)
    monkeypatch.setattr(precision, "_FEWEST_VALUES_TO_SCAN", np.inf)
    plain = ortdet.convert(recipe, input=fed, score=1e-3, max_detections=5).model
    monkeypatch.setattr(precision, "_FEWEST_VALUES_TO_SCAN", 0)
    scanned = ortdet.convert(recipe, input=fed, score=1e-3, max_detections=5).model
    onnx.checker.check_model(scanned, full_check=True)
    assert scanned.graph.node[0].op_type == "Scan" != plain.graph.node[0].op_type
    assert list(scanned.graph.input) == list(plain.graph.input)

    random = np.random.default_rng(0)
    photos = random.integers(0, 256, (3, 50, 70, 3), np.uint8)
    if fed == "tensor":
        dims = plain.graph.input[0].type.tensor_type.shape.dim[1:]
        photos = random.normal(0, 1, [3, *(d.dim_value or 64 for d in dims)]).astype(np.float32)
    expected = outputs(plain, photos)
    assert expected[0].all()
    for actual, wanted in zip(outputs(scanned, photos), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-3)

    without_scan(scanned)
    for actual, wanted in zip(
        outputs(scanned, photos[:1]), outputs(plain, photos[:1]), strict=True
    ):
        np.testing.assert_allclose(actual, wanted, atol=1e-3)


def test_a_cuda_file_keeps_its_batch_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_FEWEST_VALUES_TO_SCAN", 0)
    model = ortdet.convert(generated.write("yolo", tmp_path), target="cuda").model
    assert "Scan" not in [node.op_type for node in model.graph.node]
