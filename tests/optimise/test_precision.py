"""`--precision fp16` and `--precision int8`."""

import cv2
import numpy as np
import onnx
import pytest

import ortdet
from ortdet.contract.errors import OrtdetError, UsageError
from ortdet.optimise import in_float16
from tests.support.backbones import Layers, assert_equivalent, backbone, relu
from tests.support.models import DEMO
from tests.support.running import REPOSITORY
from tests.tools.support import call, save

RECIPE = DEMO / "recipe.toml"
SCENE = cv2.imread(str(DEMO / "scene.jpg"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    save(folder / "scène.PNG", SCENE)
    save(folder / "more" / "flipped.jpg", SCENE[:, ::-1])
    (folder / "notes.txt").write_text("not a photo")
    return folder


@pytest.fixture(scope="module")
def int8(photos):
    return ortdet.convert(RECIPE, precision="int8", calibrate=photos)


def assert_near_float32(converted, pixels, score):
    expected, found = (
        ortdet.Detector(c.to_bytes(), "cpu", 1)(SCENE, score=0.5)
        for c in (ortdet.convert(RECIPE), converted)
    )
    assert len(found) == len(expected) > 0
    a, b = (np.argsort(d.boxes[:, 0]) for d in (found, expected))
    np.testing.assert_allclose(found.boxes[a], expected.boxes[b], atol=pixels)
    np.testing.assert_allclose(found.scores[a], expected.scores[b], atol=score)


def in_half(model):
    """The nodes that read a float16 tensor."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    half = {v.name for v in graph.value_info if v.type.tensor_type.elem_type == 10}
    return [node for node in graph.node if half.intersection(node.input)]


@pytest.mark.parametrize(("rewrite", "left"), [(True, 0), (False, 1)])
def test_float16_rewrites_only_when_asked_to(rewrite, left):
    net = Layers()
    model = backbone(lambda x: net.conv(net.batch_norm(net.conv(x, 8)), 4))
    nodes = in_float16(model, (1, 3, 8, 8), rewrite=rewrite).graph.node
    assert [node.op_type for node in nodes].count("BatchNormalization") == left


def test_int8_without_rewrites_finds_the_same_boxes(photos):
    converted = ortdet.convert(RECIPE, precision="int8", calibrate=photos, rewrite=False)
    assert_near_float32(converted, pixels=2, score=0.05)


def test_float16_holds_the_backbone_alone_and_finds_the_same_boxes():
    converted = ortdet.convert(RECIPE, precision="fp16", target="cuda")
    nodes = in_half(converted.model)
    convolutions = [node for node in converted.model.graph.node if node.op_type == "Conv"]
    assert all(node in nodes for node in convolutions)
    assert all(node.name.startswith("backbone/") for node in nodes)
    assert converted.metadata.recipe["export"]["precision"] == "fp16"
    assert_near_float32(converted, pixels=0.5, score=5e-3)


def test_what_could_overflow_and_the_final_activation_stay_float32():
    net = Layers()

    def layers(x):
        y = relu(net.conv(x, 8, 3))
        y = y / ((y * y).apply("ReduceMean", axes=[1]) + 1e-10).apply("Sqrt")
        y = relu(net.conv(y, 8) * 1e7).apply("Clip", 0, 1e9)
        return net.conv(net.conv(y.apply("Tanh"), 8).apply("Clip", -1e30, 1e30), 8).apply("Sigmoid")

    model, feeds = backbone(layers), {"input": net.numbers(2, 3, 6, 6)}
    assert_equivalent(model, lambda m: in_float16(m, (1, 3, 6, 6)), feeds, error=0.3)
    result = in_float16(model, (1, 3, 6, 6))
    assert [n.op_type for n in in_half(result) if n.op_type != "Cast"] == [
        *("Conv", "Relu", "Conv", "Conv")
    ]
    assert all(np.isfinite(onnx.numpy_helper.to_array(t)).all() for t in result.graph.initializer)


def test_a_backbone_that_cannot_be_halved_is_refused():
    with pytest.raises(OrtdetError, match="No layer of this backbone can become fp16"):
        in_float16(backbone(relu), (1, 3, 6, 6))


def test_int8_quantises_the_backbone_alone_and_reports_on_it(int8):
    onnx.checker.check_model(int8.model, full_check=True)
    graph = int8.model.graph
    assert {node.domain for node in graph.node} == {""}
    quantised = [node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert quantised and all(name.startswith("backbone/") for name in quantised)
    assert any("times as fast as float32" in n and "2 calibration" in n for n in int8.notes)
    assert_near_float32(int8, pixels=8, score=0.15)


def test_int8_gives_the_same_bytes_from_the_command_line(int8, photos, tmp_path, capsys):
    flags = ["--precision", "int8", "--calibrate", photos, "-o", tmp_path / "m.onnx"]
    called = call(capsys, "convert", RECIPE, *flags)
    assert called.status == 0
    assert "times as fast" in called.err
    assert (tmp_path / "m.onnx").read_bytes() == int8.to_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"precision": "int8"}, "--calibrate DIR"),
        ({"calibrate": DEMO}, "no effect without --precision int8"),
        ({"precision": "int8", "calibrate": RECIPE}, "is not a folder"),
        ({"precision": "int8", "calibrate": REPOSITORY / "convert"}, "holds no image"),
        ({"precision": "int8", "calibrate": DEMO, "input": "tensor"}, "needs --input image"),
        ({"precision": "int8", "calibrate": DEMO, "target": "cuda"}, "use --precision fp16"),
        ({"precision": "fp16", "input": "heads"}, "--input heads has none"),
    ],
)
def test_a_precision_that_cannot_apply_is_refused(flags, message):
    with pytest.raises((OrtdetError, UsageError), match=message):
        ortdet.convert(RECIPE, **flags)
