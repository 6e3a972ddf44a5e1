import tomllib

import cv2
import numpy as np
import onnx
import pytest

import ortdet
from benchmarks import generated
from ortdet.cli import execute
from ortdet.contract.errors import OrtdetError
from tests.support import exports
from tests.support.exports import Export
from tests.support.models import DEMO, parse

NAMES = {0: "cat", 1: 'the "dog"\n', 2: "señal 🚦"}
ULTRALYTICS = {"names": NAMES, "stride": 32, "task": "detect", "imgsz": [64, 96]}


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*words, status=0):
        assert execute(["inspect", *map(str, words)]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return call


def saved(folder, layout, classes=3, **properties):
    net = Export(classes=classes)
    return net.save(folder / "m.onnx", getattr(exports, layout)(net), **properties)


@pytest.mark.parametrize(
    ("layout", "properties", "head"),
    [
        ("yolov8", ULTRALYTICS, {"layout": "channels_first", "best_class_only": True}),
        ("yolov5", {"names": list(NAMES.values()), "stride": 32}, {"objectness": True}),
        ("yolov8_pose", ULTRALYTICS | {"task": "pose", "kpt_shape": [17, 3]}, {"landmarks": 17}),
    ],
)
def test_an_export_that_describes_itself_needs_no_recipe(
    tmp_path, inspect, layout, properties, head
):
    model = saved(tmp_path, layout, **properties)
    described = ortdet.convert(model).metadata
    assert described.labels == list(NAMES.values())
    assert head.items() <= described.recipe["head"].items()
    assert described.recipe["image"]["resize"] == "letterbox"

    text = inspect(model, "--recipe")
    assert "# guess" not in text
    (tmp_path / "r.toml").write_text(text, encoding="utf-8")
    assert ortdet.convert("r.toml").metadata.recipe == described.recipe


@pytest.mark.parametrize(
    ("layout", "properties"),
    [
        ("yolov8", {}),
        ("yolox", {}),
        ("yolov8_maps", ULTRALYTICS),
        ("rt_detr_table", ULTRALYTICS),
        ("yolov8", ULTRALYTICS | {"task": "obb"}),
        ("yolov8", ULTRALYTICS | {"end2end": True}),
        ("yolov8", ULTRALYTICS | {"args": {"nms": True}}),
        ("yolov8", ULTRALYTICS | {"names": ["one", "two"]}),
        ("yolov8", ULTRALYTICS | {"names": "open('executed', 'w')"}),
        ("yolov8", ULTRALYTICS | {"names": "{0: 'cut"}),
    ],
)
def test_convert_points_to_inspect_where_anything_would_be_a_guess(tmp_path, layout, properties):
    with pytest.raises(OrtdetError, match="inspect MODEL --recipe"):
        ortdet.convert(saved(tmp_path, layout, **properties))


def test_a_recipe_may_read_other_tensors_than_the_metadata_implies(tmp_path):
    net = Export()
    net.save(tmp_path / "m.onnx", exports.yolov8(net) | exports.yolov8_maps(net), **ULTRALYTICS)
    (tmp_path / "r.toml").write_text(
        'source.model = "m.onnx"\n[head]\nfamily = "dense"\npredictions = ["p8", "p16", "p32"]\n'
        'layout = "channels_first"\nactivation = "sigmoid"\nbox_coding = "edges"\nbins = 16\n'
        "cell_offset = 0.5\nstrides = [8, 16, 32]\n"
    )
    assert ortdet.convert(tmp_path / "r.toml").metadata.recipe["head"]["top_k"] is None


def test_class_names_rule_out_readings_with_another_class_count(tmp_path, inspect):
    assert "Choices" in inspect(saved(tmp_path, "yolov8_pose", 1))
    report = inspect(saved(tmp_path, "yolov8_pose", 1, names=["person"], stride=32))
    assert "Guess     YOLOv8 or YOLO11, pose" in report


def test_probe_draws_one_panel_for_each_choice(tmp_path, inspect):
    cv2.imwrite("photo.png", np.full((100, 200, 3), 90, np.uint8))
    inspect(saved(tmp_path, "yolov5_maps"), "--probe", "photo.png", "-o", "seen.png")
    first, second, third = np.hsplit(cv2.imread("seen.png")[60:], 3)
    assert (first != second).any()
    assert (second != third).any()
    assert "one of the inputs" in inspect(
        "m.onnx", "--probe", "photo.png", "-o", "photo.png", status=2
    )


def test_a_converted_file_gives_back_a_recipe_that_rebuilds_it(tmp_path, inspect):
    converted = ortdet.convert(DEMO / "recipe.toml")
    report = inspect(converted.save("qr.onnx"))
    assert all(word in report for word in ("centernet", "score_threshold, optional", "SHA-256"))
    (tmp_path / "r.toml").write_text(inspect("qr.onnx", "--recipe"))
    assert ortdet.convert("r.toml", from_dir=DEMO).to_bytes() == converted.to_bytes()


@pytest.mark.parametrize("family", generated.FAMILIES)
def test_the_recipe_rebuilds_every_family_and_keeps_its_limits_off(tmp_path, inspect, family):
    recipe = generated.write(family, tmp_path, classes=2)
    recipe.write_text(recipe.read_text().replace("post_nms_topn = 50", "post_nms_topn = 0"))
    converted = ortdet.convert(recipe, max_detections=0, size=64)
    recipe.write_text(inspect(converted.save("m.onnx"), "--recipe"))
    assert ortdet.convert(recipe).to_bytes() == converted.to_bytes()


def test_a_darknet_model_states_all_and_a_caffe_model_leaves_its_mean_open(corpus, inspect):
    models = corpus / "models"
    assert "# guess" not in inspect(models / "yoloface-500k-v2/yoloface-500k-v2.cfg", "--recipe")
    text = inspect(next(models.glob("face-detection-retail-0044/*.prototxt")), "--recipe")
    assert "# mean = [104, 117, 123] # guess" in text
    assert list(tomllib.loads(text)) == ["source"]


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("g (float[1,3,64,64] x) => (float[1,12288] y) { y = Flatten(x) }", "none of the known"),
        ("g (float[1,3,64,64] x) => (float[1] y) { y = vendor.Thing(x) }", "not standard ONNX"),
        (
            "g (float[1,9,4] x, float[1,1,9] s) => (int64[k,3] y) { y = NonMaxSuppression(x, s) }",
            "already selects",
        ),
    ],
)
def test_a_model_that_cannot_be_read_is_still_described(inspect, graph, reason):
    onnx.save(parse(graph), "m.onnx")
    assert reason in inspect("m.onnx")
    assert "head" not in tomllib.loads(inspect("m.onnx", "--recipe"))
