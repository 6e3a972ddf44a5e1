import numpy as np
import pytest

from ortdet.contract.errors import OrtdetError
from ortdet.converter.assemble import assemble
from ortdet.graph.proposals import Proposal
from tests.support.heads import choose, random_scores, random_select, seeds
from tests.support.running import session
from tests.support.two_stage import FedMaps, assert_equals_reference, recipe_for

RPN = {"scores": "objectness", "deltas": "moves", "activation": "none"}
ROI = {
    "pooling": "max",
    "features": "features",
    "input": "pooled",
    "pooled_size": [3, 2],
    "scores": "cls",
    "deltas": "bbox",
    "activation": "softmax",
}


def random_first_stage(random, batch):
    proposal = {
        **RPN,
        "activation": choose(random, "none", "sigmoid", "softmax"),
        "layout": choose(random, "nchw", "nhwc"),
        "feat_stride": choose(random, 8, 16),
        "base_size": choose(random, 16, 32),
        "ratios": choose(random, [0.5, 1, 2], [1.5]),
        "scales": choose(random, [1, 2.5], [2]),
        "anchor_rounding": choose(random, "half_even", "half_up"),
        "anchors": choose(random, [], [], [[-11.5, -8.3, 27.5, 24.3], [2, 1, 14, 16]]),
        "min_size": choose(random, 0, 16, 30),
        "min_size_after_topn": choose(random, False, True),
        "pre_nms_topn": choose(random, 0, 1, 40, 6000),
        "post_nms_topn": choose(random, 0, 1, 20, 60),
        "nms_thresh": choose(random, 0.31, 0.71),
    }
    coding = {
        "pixel_offset": choose(random, 0, 1, 1),
        "inclusive_corner": choose(random, False, True),
        "max_log_size": choose(random, None, 0.2),
    }
    anchors, grid = len(Proposal(**proposal).cell_anchors()), choose(random, (7, 9), (2, 3))
    planes = anchors * (2 if proposal["activation"] == "softmax" else choose(random, 1, 2))
    maps = {
        "objectness": random_scores(random, (batch, planes, *grid), proposal["activation"]),
        "moves": random.normal(0, 0.3, (batch, 4 * anchors, *grid)),
        "features": random.normal(0, 1, (batch, 3, *grid)),
    }
    if proposal["layout"] == "nhwc":
        maps = {name: array.transpose(0, 2, 3, 1) for name, array in maps.items()}
    size = [side * proposal["feat_stride"] - 3 for side in reversed(grid)]
    return {"proposal": proposal, "coding": coding}, size, maps


def roi_weights(random, classes, boxes):
    return {
        "cls": random.normal(0, 0.4, (18, classes)).astype(np.float32),
        "bbox": random.normal(0, 0.05, (18, 4 * boxes)).astype(np.float32),
    }


@pytest.mark.parametrize("seed", seeds(50))
def test_proposals_with_any_options_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    head, size, maps = random_first_stage(random, choose(random, 1, 3))
    select = choose(random, {}, random_select(random))
    assert_equals_reference(recipe_for(head, size, **select), maps, scale=choose(random, 1, 0.7))


@pytest.mark.parametrize("seed", seeds(70))
def test_both_stages_with_any_options_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    head, size, maps = random_first_stage(random, choose(random, 1, 3))
    classes = choose(random, 2, 5)
    head["roi"] = {
        **ROI,
        "pooling": choose(random, "max", "align"),
        "sampling_ratio": choose(random, 0, 2),
        "half_pixel": choose(random, False, True),
        "activation": choose(random, "softmax", "sigmoid"),
        "background_label_id": choose(random, 0, -1, classes - 1),
        "delta_weights": choose(random, [1, 1, 1, 1], [10, 10, 5, 5]),
        "decode_in": choose(random, "photo", "input"),
        "suppress_in": choose(random, "photo", "input"),
    }
    weights = roi_weights(random, classes, choose(random, classes, 1, 2))
    recipe = recipe_for(head, size, **random_select(random))
    assert_equals_reference(recipe, maps, weights, scale=choose(random, 1, 0.7, 1.6))


@pytest.mark.parametrize("seed", seeds(24))
def test_a_pyramid_with_any_options_equals_the_reference(seed):
    random = np.random.default_rng(seed)
    batch, activation = choose(random, 1, 3), choose(random, "none", "sigmoid", "softmax")
    grids, counts, maps, levels = [(10, 13), (5, 7), (3, 4)], [2, 1, 2], {}, []
    for index, (grid, count) in enumerate(zip(grids, counts, strict=True)):
        planes = count * (2 if activation == "softmax" else 1)
        maps[f"objectness{index}"] = random_scores(random, (batch, planes, *grid), activation)
        maps[f"moves{index}"] = random.normal(0, 0.3, (batch, 4 * count, *grid))
        maps[f"p{index}"] = random.normal(0, 1, (batch, 3, *grid))
        anchors = np.array([[-9, -6, 9, 6], [-5, -11, 5, 11]])[:count] * 2**index
        levels.append({"anchors": anchors.tolist(), "stride": choose(random, "whole", 8 << index)})
    proposal = {
        "scores": ["objectness0", "objectness1", "objectness2"],
        "deltas": ["moves0", "moves1", "moves2"],
        "activation": activation,
        "levels": levels,
        "score_thresh": choose(random, None, None, 0.5),
        "min_size": choose(random, 0.001, 12),
        "min_size_in": choose(random, "photo", "input") if seed % 4 else "photo",
        "min_size_after_topn": choose(random, False, True),
        "pre_nms_topn": choose(random, 0, 15, 15, 1000),
        "post_nms_topn": choose(random, 0, 25),
        "nms_thresh": 0.41,
    }
    head = {"proposal": proposal, "coding": {"pixel_offset": choose(random, 0, 1)}}
    if seed % 4:
        head["roi"] = ROI | {
            "pooling": "align",
            "features": ["p0", "p1", "p2"],
            "spatial_scale": [1 / 8, 1 / 16, 1 / 32],
            "canonical_size": 22,
            "sampling_ratio": choose(random, 0, 2),
            "min_size": choose(random, None, 14),
        }
    recipe = recipe_for(head, (104, 80), **choose(random, {}, random_select(random)))
    assert_equals_reference(recipe, maps, roi_weights(random, 4, 4), scale=choose(random, 1, 0.7))


def test_extras_and_indices_follow_their_rois():
    random = np.random.default_rng(3)
    proposal, size, maps = one_anchor(random.random((2, 1, 3, 4)), 7)
    maps = {name: np.float32(array) for name, array in maps.items()}
    weights = roi_weights(random, 3, 3)
    weights["bbox"] *= 0

    def outputs(head):
        recipe = recipe_for(head, size, {"indices": True}, score=0, iou=1)
        runner = session(assemble(recipe, FedMaps(maps, weights))[0])
        feeds = {entry.name: maps[entry.name] for entry in runner.get_inputs()}
        return dict(
            zip((o.name for o in runner.get_outputs()), runner.run(None, feeds), strict=True)
        )

    first = {"proposal": proposal, "coding": {"pixel_offset": 0}}
    rois, found = outputs(first), outputs(first | {"roi": ROI | {"extras": {"logits": "cls"}}})
    for image in range(2):
        ranked = np.argsort(-maps["objectness"][image].ravel())
        assert rois["detection_indices"][image, :12].tolist() == ranked.tolist()
        boxes, scores, classes, indices, logits = (
            found[f"detection_{name}"][image, :24]
            for name in ("boxes", "scores", "classes", "indices", "logits")
        )
        np.testing.assert_allclose(boxes, rois["detection_boxes"][image, indices], atol=1e-4)
        own = np.exp(logits[np.arange(24), classes]) / np.exp(logits).sum(axis=1)
        np.testing.assert_allclose(scores, own, rtol=1e-5)


LEVEL = {"anchors": [[-8, -8, 8, 8]], "stride": 8}
PYRAMID = ROI | {"pooling": "align", "features": ["p2", "p3"]}


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ({"proposal": RPN | {"levels": [LEVEL] * 2}}, "one for each level"),
        ({"proposal": RPN | {"levels": [LEVEL], "scales": 2}}, "scales does not go with levels"),
        ({"proposal": RPN | {"levels": [LEVEL]}, "roi": ROI}, "needs a spatial_scale"),
        ({"proposal": RPN, "roi": PYRAMID}, "one value for each of features"),
        ({"proposal": RPN, "roi": PYRAMID | {"spatial_scale": [0.125, 0.25]}}, "half the one"),
    ],
)
def test_a_pyramid_that_does_not_add_up_is_refused(head, message):
    with pytest.raises(OrtdetError, match=message):
        recipe_for(head, 64)


def test_the_default_anchors_are_py_faster_rcnns():
    anchors = Proposal(**RPN).cell_anchors()
    assert anchors[[0, 4, 8]].tolist() == [
        [-84, -40, 99, 55],
        [-120, -120, 135, 135],
        [-168, -344, 183, 359],
    ]


def one_anchor(objectness, side):
    batch, _, rows, columns = objectness.shape
    random = np.random.default_rng(0)
    maps = {
        "objectness": objectness,
        "moves": np.zeros((batch, 4, rows, columns)),
        "features": random.normal(0, 1, (batch, 3, rows, columns)),
    }
    proposal = RPN | {"anchors": [[-side, -side, side, side]], "min_size": 0}
    return proposal, (columns * 16, rows * 16), maps


def test_zero_deltas_grow_a_box_by_one_pixel():
    proposal, size, maps = one_anchor(np.float32([[[[0, 0], [0, 1]]]]), 4)
    [found] = assert_equals_reference(recipe_for({"proposal": proposal}, size), maps)
    assert found[0].tolist() == [12, 12, 21, 21, 1, 0]


@pytest.mark.parametrize(("side", "expected"), [(4, 5000), (5000, 1)])
def test_5000_proposals_separate_or_stacked(side, expected):
    proposal, size, maps = one_anchor(np.random.default_rng(0).random((1, 1, 50, 100)), side)
    recipe = recipe_for({"proposal": proposal}, size, max_detections=0 if side == 4 else 10)
    assert len(assert_equals_reference(recipe, maps)[0]) == expected


@pytest.mark.parametrize("post_nms_topn", [0, 30])
@pytest.mark.parametrize("proposals", [(12, 0, 12), (0,), (1,)])
def test_images_with_no_or_one_proposal(proposals, post_nms_topn):
    objectness = np.where(np.arange(12) < np.reshape(proposals, (-1, 1)), 0.5, np.nan)
    proposal, size, maps = one_anchor(objectness.reshape(-1, 1, 3, 4), 7)
    head = {"proposal": proposal | {"post_nms_topn": post_nms_topn}, "roi": ROI}
    weights = roi_weights(np.random.default_rng(1), 3, 3)
    found = assert_equals_reference(recipe_for(head, size, score=0, iou=1), maps, weights)
    assert [len(image) for image in found] == [2 * count for count in proposals]


def test_1203_classes():
    random = np.random.default_rng(2)
    proposal, size, maps = one_anchor(random.random((1, 1, 3, 4)), 20)
    recipe = recipe_for({"proposal": proposal, "roi": ROI}, size, score=0, max_detections=0)
    [found] = assert_equals_reference(recipe, maps, roi_weights(random, 1203, 1203))
    assert set(found[:, 5]) == set(range(1, 1203))
