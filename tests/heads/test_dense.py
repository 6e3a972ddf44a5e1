import numpy as np
import pytest

from ortdet.contract.errors import OrtdetError
from tests.support.heads import (
    assert_equals_reference,
    build,
    choose,
    further,
    random_scores,
    random_select,
    recipe_for,
    run,
)
from tests.support.running import assert_same_rows, session

TABLE = {
    "family": "dense",
    "predictions": "out",
    "layout": "channels_last",
    "activation": "none",
    "box_coding": "centre_size",
}


def random_boxes(random, head, shape):
    if head["box_coding"] in ("offsets", "edges"):
        return random.normal(0.7, 1, (*shape, 4 * head.get("bins", 1)))
    near, size = random.uniform(0, 0.8, (*shape, 2)), random.uniform(0, 0.4, (*shape, 2))
    values = np.concatenate([near, near + size if head["box_coding"] == "corners" else size], -1)
    return values * (1 if head["box_units"] == "fractions" else 100)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 70))]
)
def test_any_options_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    batch, classes = choose(random, 1, 3), choose(random, 1, 2, 7)
    width, height = choose(random, (128, 64), (128, 64), (72, 40))
    strides, form = choose(random, [8], [8, 16], [8, 16, 32]), choose(random, "one", "many", "maps")
    head = {
        "family": "dense",
        "layout": choose(random, "channels_first", "channels_first", "channels_last"),
        "activation": choose(random, "none", "sigmoid"),
        "box_coding": choose(random, "centre_size", "corners", "offsets", "edges", "edges"),
        "objectness": choose(random, False, False, True),
        "background": classes > 1 and choose(random, False, True),
        "best_class_only": choose(random, False, True),
        "pixel_offset": choose(random, 0, 1),
        "top_k": choose(random, 0, 0, 20),
    }
    head["objectness_only"] = head["objectness"] and classes == 1 and seed % 2 == 0
    per_cell = 1
    if head["box_coding"] in ("offsets", "edges"):
        per_cell = 1 if form == "maps" else choose(random, 1, 2)
        head |= {"strides": strides, "anchors_per_cell": per_cell}
    else:
        head["box_units"] = choose(random, "pixels", "fractions")
    if head["box_coding"] == "edges":
        head |= {"cell_offset": choose(random, 0, 0.5), "bins": choose(random, 1, 5)}
    grids = [(-(-height // stride), -(-width // stride)) for stride in strides]
    lengths = [rows * columns * per_cell for rows, columns in grids]
    extents = {"one": [(sum(lengths),)], "many": [(n,) for n in lengths], "maps": grids}[form]

    apart, tensors = choose(random, False, True), {}
    for level, extent in enumerate(extents):
        shape = (batch, *extent)
        parts = {"boxes": random_boxes(random, head, shape)}
        scores = random_scores(random, (*shape, classes), head["activation"])
        if head["objectness"]:
            parts["objectness"] = random_scores(random, (*shape, 1), head["activation"])
            # Products that are equal on paper may differ in the last bit, and then rank either way.
            scores = scores * random.uniform(0.9, 1, scores.shape)
        parts["scores"] = scores
        if seed % 3:
            head |= {"landmarks": 2, "landmark_visibility": seed % 3 == 2}
            head |= {"landmark_scale": 2} if "strides" in head else {}
            parts["landmarks"] = further(*shape, 2 * (1 + seed % 3), seed=level)
        if not apart:
            head["extras"] = {"more": 3}
            parts = {"predictions": np.concatenate([*parts.values(), further(*shape, 3)], -1)}
        for key, values in parts.items():
            head[key] = [f"{key}{index}" for index in range(len(extents))]
            first = head["layout"] == "channels_first"
            tensors[f"{key}{level}"] = np.moveaxis(values, -1, 1) if first else values
    select = random_select(random)
    if head["pixel_offset"] and select["nms"] == "diou":
        select["nms"] = "iou"
    assert_equals_reference(recipe_for(head, (width, height), **select), tensors)


@pytest.mark.parametrize(
    ("options", "nms", "classes"),
    [
        ({}, "iou", [1, 2, 0]),
        ({"best_class_only": True}, "iou", [1, 2]),
        ({"best_class_only": True}, "agnostic", [1]),
    ],
)
def test_best_class_and_agnostic_modes_thin_out_one_object(options, nms, classes):
    table = np.float32([[[20, 20, 10, 10, 0.5, 0.9, 0], [20, 21, 10, 10, 0, 0, 0.7]]])
    [found] = run(recipe_for(TABLE | options, 64, nms=nms), {"out": table})
    assert found[:, 5].tolist() == classes


def test_the_best_class_wins_where_every_class_of_every_box_passes():
    random = np.random.default_rng(0)
    table = random.uniform(0.5, 1, (2, 4 + 9, 48)).astype(np.float32)
    table[:, 0] = np.arange(48) * 2
    head = TABLE | {"layout": "channels_first", "best_class_only": True}
    images = run(recipe_for(head, 128), {"out": table})
    for found, scores in zip(images, table[:, 4:], strict=True):
        by_place = found[np.argsort(found[:, 0])]
        assert by_place[:, 5].tolist() == scores.argmax(axis=0).tolist()


def test_yolox_cells_run_through_the_levels_in_rows():
    table = np.zeros((1, 8 * 4 + 4 * 2, 7), np.float32)
    table[0, 32 + 4 + 2] = [0.25, 0.5, np.log(2), 0, 0.8, 0.1, 0.5]
    head = TABLE | {"box_coding": "offsets", "objectness": True, "strides": [8, 16]}
    [found] = run(recipe_for(head, (64, 32)), {"out": table})
    assert_same_rows(found, [36 - 16, 24 - 8, 36 + 16, 24 + 8, 0.4, 1])


def test_dfl_distances_are_the_means_of_their_bins():
    bins = np.full((4, 16), -50.0)
    bins[0, [1, 2]], bins[1, 0], bins[2, 3], bins[3, 15] = 0, 0, 0, 0
    feature_map = np.full((1, 66, 4, 4), -9, np.float32)
    feature_map[0, :, 1, 2] = [*bins.ravel(), -9, 0]
    head = TABLE | {"box_coding": "edges", "bins": 16, "cell_offset": 0.5, "strides": 8}
    head |= {"layout": "channels_first", "activation": "sigmoid"}
    [found] = run(recipe_for(head, 32), {"out": feature_map})
    assert_same_rows(found, [20 - 12, 12, 20 + 24, 12 + 120, 0.5, 1])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_landmarks_extras_and_indices_follow_their_boxes(target):
    table = np.zeros((2, 4 * 4 * 2, 4 + 1 + 6 + 2), np.float32)
    table[1, (2 * 4 + 3) * 2 + 1] = [1, 1, 1, 1, 0.9, 0.5, -1, 0, 1, 2, 50, 7, 8]
    head = TABLE | {"box_coding": "edges", "cell_offset": 0, "strides": 8, "anchors_per_cell": 2}
    head |= {"landmarks": 2, "landmark_visibility": True, "landmark_scale": 2, "extras": {"x": 2}}
    recipe = recipe_for(head, 32, export={"indices": True, "target": target})
    wanted = ["boxes", "landmarks", "visibility", "x", "indices"]
    outputs = session(build(recipe, {"out": table})).run(
        [f"detection_{name}" for name in wanted], {"out": table}
    )
    assert not any(output[0].any() for output in outputs)
    assert [output[1, 0].tolist() for output in outputs] == [
        [16, 8, 32, 24],
        [[32, 0], [40, 48]],
        [0.5, 1],
        [7, 8],
        23,
    ]


def test_the_extra_pixel_of_suppression_is_one_of_the_photo():
    table = np.float32([[[0, 0, 4, 4, 0.9], [2, 0, 6, 4, 0.8]]])
    recipe = recipe_for(TABLE | {"box_coding": "corners", "pixel_offset": 1}, 32, iou=0.4)
    # The IoU is 15 / 35 in these pixels, and 861 / 2501 in pixels a tenth as large.
    counts = [len(run(recipe, {"out": table}, image_scale=scale)[0]) for scale in (1, 0.1)]
    assert counts == [1, 2]


def test_a_yolo_index_counts_levels_then_anchors_then_cells():
    maps = {name: np.full((2, 2, n, n, 7), -9, np.float32) for name, n in (("a", 4), ("b", 2))}
    maps["b"][1, 1, 1, 0, 4:] = [9, -9, 9]
    levels = [{"map": name, "anchors": [[4, 4], [8, 8]]} for name in maps]
    head = {"family": "yolo", "activation": "sigmoid", "layout": "nahwc", "levels": levels}
    runner = session(build(recipe_for(head, 32, export={"indices": True}), maps))
    assert runner.run(["detection_indices"], maps)[0].tolist() == [[0], [32 + 4 + 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"box_coding": "offsets"}, "need strides"),
        ({"box_coding": "offsets", "strides": [8, 16]}, r"give \[20\] rows .* has \[16\]"),
        ({"box_coding": "edges", "strides": 8}, "needs a cell_offset"),
        ({"strides": 8}, "take no strides"),
        ({"classes": 2}, "says 2 classes"),
        ({"landmarks": 2}, "holds 7 values per location"),
        ({"boxes": "out"}, "either predictions"),
        ({"objectness": True, "objectness_only": True}, "for one class"),
        ({"predictions": None, "boxes": "box", "scores": "short"}, "same locations"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(options, message):
    shapes = {"out": (1, 16, 7), "box": (1, 16, 4), "short": (1, 15, 2)}
    with pytest.raises(OrtdetError, match=message):
        build(recipe_for(TABLE | options, 32), {n: np.zeros(s) for n, s in shapes.items()})
