import numpy as np
import pytest

from ortdet import reference
from ortdet.contract.errors import OrtdetError
from ortdet.converter.assemble import assemble
from ortdet.graph.builder import graphs_within
from ortdet.recipe.draft import complete
from ortdet.reference.common import Geometry, Heads
from tests.support import heads
from tests.support.heads import (
    assert_equals_reference,
    choose,
    random_scores,
    random_select,
    recipe_for,
    seeds,
)
from tests.support.running import assert_same_rows, rows, session


def one_level(anchors=((10, 20),), **options):
    level = {"map": "map", "anchors": anchors, "scale_x_y": options.pop("scale_x_y", 1)}
    return {"family": "yolo", "activation": "sigmoid", "levels": [level], **options}


def any_select(random):
    select = random_select(random)
    return select | {"nms": choose(random, select["nms"], select["nms"], "objectness")}


def random_map(random, head, batch, anchors, classes, grid):
    def part(fields):
        return batch, anchors, fields, *grid

    box = random.normal(0, 1, part(8 if head["gaussian"] else 4))
    if (head["box_activation"] or head["activation"]) == "none":
        box = random.random(box.shape)
    objectness = random_scores(random, part(1), head["activation"])
    activation = head["class_activation"] or head["activation"]
    values = random_scores(random, part(classes), activation)
    # Products that are equal on paper may differ in the last bit, and then rank either way.
    values = values + random.normal(0, 0.01, values.shape) * (activation != "none")
    joined = np.concatenate([box, objectness, values], axis=2).reshape(batch, -1, *grid)
    if head["layout"] == "nahwc":
        return joined.reshape(part(-1)).transpose(0, 1, 3, 4, 2)
    return joined.transpose(0, 2, 3, 1) if head["layout"] == "nhwc" else joined


def random_tree(random, nodes):
    """Runs of siblings, some of which share their parent with an earlier run."""
    parents = [-1] * int(random.integers(1, 4))
    while len(parents) < nodes:
        parents += [int(random.integers(-1, len(parents)))] * int(random.integers(1, 6))
    return parents[:nodes]


@pytest.mark.parametrize("seed", seeds(100))
def test_any_options_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    head = {
        "family": "yolo",
        "activation": choose(random, "none", "sigmoid", "sigmoid"),
        "class_activation": choose(random, None, None, "softmax", "sigmoid", "none"),
        "box_activation": choose(random, None, None, "none", "sigmoid"),
        "size_coding": choose(random, "log", "squared"),
        "anchor_units": choose(random, "pixels", "cells"),
        "gaussian": choose(random, False, False, True),
        "layout": choose(random, "nchw", "nhwc", "nahwc"),
        "best_class_only": seed % 3 == 1,
        "levels": [],
    }
    batch, classes = choose(random, 1, 3), choose(random, 1, 2, 7)
    if seed % 4 == 0:
        classes = choose(random, 1, 9, 30)
        head |= {"class_activation": "softmax", "gaussian": False}
        head["tree"] = random_tree(random, classes)
        head["hier_thresh"] = choose(random, 0, 0.05, 0.5, 1)
        head["class_map"] = random.permutation(classes)[:4].tolist()
        head["use_class_map"] = seed % 12 == 0
    head["objectness_only"] = classes == 1 and seed % 4 == 1
    tensors = {}
    for index in range(choose(random, 1, 2, 3)):
        anchors, grid = choose(random, 1, 3), choose(random, (1, 1), (2, 3), (7, 9), (10, 4))
        largest = 3 if head["anchor_units"] == "cells" else 60
        level = {
            "map": f"map{index}",
            "anchors": random.uniform(0.5, largest, (anchors, 2)).tolist(),
            "scale_x_y": choose(random, 1, 1.05, 2),
            "stride": choose(random, None, None, 128 // grid[1]),
        }
        head["levels"].append(level)
        tensors[level["map"]] = random_map(random, head, batch, anchors, classes, grid)
    assert_equals_reference(recipe_for(head, (128, 96), **any_select(random)), tensors)


@pytest.mark.parametrize("seed", seeds(40))
def test_any_yolo_v1_options_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    side, per_cell, classes = choose(random, 1, 3, 7), choose(random, 1, 3), choose(random, 1, 5)
    head = {
        "family": "yolo_v1",
        "predictions": "vector",
        "side": side,
        "boxes_per_cell": per_cell,
        "classes": classes,
        "class_activation": choose(random, "none", "softmax"),
        "size_coding": choose(random, "linear", "sqrt"),
    }
    vector = random.normal(0.4, 0.6, (choose(random, 1, 3), side**2 * (classes + 5 * per_cell)))
    scored = vector[:, : side**2 * (classes + per_cell)]
    scored[random.random(scored.shape) < 0.05] = choose(random, 0, np.nan)
    assert_equals_reference(recipe_for(head, (128, 96), **any_select(random)), {"vector": vector})


def blank(classes=2, grid=(4, 8), batch=1):
    """One anchor whose boxes sit in the middle of their cells, with no object anywhere."""
    values = np.zeros((batch, 5 + classes, *grid))
    values[:, 4:] = -30
    return values


def detect(values, head=None, **select):
    size = (values.shape[3] * 8, values.shape[2] * 8)
    return assert_equals_reference(recipe_for(head or one_level(), size, **select), {"map": values})


@pytest.mark.parametrize(
    ("options", "box"),
    [
        ({}, [31, -18, 61, 42]),
        ({"scale_x_y": 2}, [33, -18, 63, 42]),
        ({"anchor_units": "cells"}, [-74, -228, 166, 252]),
        ({"size_coding": "squared"}, [34.75, -10.5, 57.25, 34.5]),
    ],
)
def test_a_cell_decodes_to_its_box(options, box):
    values = blank()
    values[0, :, 1, 5] = np.log(3), 0, np.log(3), np.log(3), 30, -30, 0
    assert_same_rows(detect(values, one_level(**options))[0], [*box, 0.5, 1])


def test_uncertainty_lowers_a_gaussian_score():
    values = blank(5)
    values[0, :, 1, 5] = 0, 0, 0, 30, 0, -30, 0, -30, 30, 30
    values[0, 8:, values[0, 9] < 0] = -30
    assert_same_rows(detect(values, one_level(gaussian=True))[0], [39, 2, 49, 22, 0.625, 0])


def test_a_box_carries_every_label_above_the_threshold():
    values = blank(3)
    values[0, 4:, 2, 2] = 30, 1, -30, 2
    assert detect(values)[0][:, 5].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("nms", "labels"), [("iou", [1, 0, 2]), ("agnostic", [1]), ("objectness", [0, 2])]
)
def test_the_loser_by_objectness_loses_all_its_labels(nms, labels):
    values = blank(3)
    values[0, 4:, 2, 2] = 5, 1, -30, 0
    values[0, 4:, 2, 3] = 4, -30, 9, -30
    assert detect(values, one_level([(90, 90)]), nms=nms)[0][:, 5].tolist() == labels


def test_a_box_without_labels_still_suppresses_by_objectness():
    values = blank()
    values[0, 4, 2, 2] = 5
    values[0, 4:6, 2, 3] = 4
    values[0, 4:6, 0, 7] = 3
    [found] = detect(values, one_level([(40, 40)]), nms="objectness", max_detections=1)
    assert found[:, 0].tolist() == [40]


@pytest.mark.parametrize(("columns", "count"), [(4, 1), (64, 2)])
def test_diou_is_measured_in_fractions_of_the_image(columns, count):
    values = blank(1, (4, columns))
    values[0, 4:, 1, 1], values[0, 4:, 2, 1] = 5, 4
    assert len(detect(values, one_level([(80, 32)]), nms="diou", iou=0.5)[0]) == count


def test_class_values_above_one_outrank_a_higher_objectness():
    values = blank(1, (9, 9))
    values[0, 4], values[0, 5] = np.linspace(0.5, 0.9, 81).reshape(9, 9), 1
    values[0, 4:, 0, 0], values[0, 4:, 0, 1] = (0.3, 5), (0.2, 9)
    [found] = detect(values, one_level(activation="none"), max_detections=1)
    assert found[:, 4].tolist() == [1.5]


TREE = one_level(class_activation="softmax", tree=[-1, -1, 1, 1, 3, 3])


def tree_scene():
    """The best path has probabilities of 0.9, 0.72, 0.54, so certainties of 0.9, 0.648, 0.35."""
    values = blank(6)
    values[0, 4:, 0, 0] = 0, *np.log([0.1, 0.9, 0.2, 0.8, 0.25, 0.75])
    return {"map": np.float32(values)}


@pytest.mark.parametrize(("hier", "label"), [(0.95, 1), (0.7, 1), (0.6, 3), (0.36, 3), (0.34, 5)])
def test_hier_thresh_sets_the_depth_at_each_call(hier, label):
    [found] = heads.run(recipe_for(TREE, (64, 32)), tree_scene(), hier_thresh=hier)
    assert found[:, 4:].tolist() == [[0.5, label]]


def test_a_class_map_scores_its_nodes_by_their_absolute_probability():
    head = TREE | {"class_map": [0, 5, 1], "use_class_map": True}
    [found] = detect(tree_scene()["map"], head, score=0.1)
    np.testing.assert_allclose(found[:, 4:], [[0.45, 2], [0.27, 1]], atol=1e-6)


@pytest.mark.parametrize("nms", ["iou", "diou", "objectness"])
@pytest.mark.parametrize(("side", "count"), [(4, 2000), (90000, 1)])
def test_2000_boxes_separate_or_stacked(nms, side, count):
    values = blank(1, (40, 50))
    values[0, 4], values[0, 5] = np.random.default_rng(0).permutation(2000).reshape(40, 50) / 999, 9
    cap = 0 if count > 1 else 10
    [found] = detect(values, one_level([(side, side)]), nms=nms, max_detections=cap)
    assert len(found) == count


@pytest.mark.parametrize("nms", ["iou", "objectness"])
def test_1203_classes_in_a_batch_of_full_empty_full(nms):
    values = blank(1203, (3, 3), batch=3)
    values[::2, 4] = 30
    values[:, 5:] = np.random.default_rng(1).integers(-64, 32, (3, 1203, 3, 3)) / 16
    found = detect(values, one_level([(12, 12)]), nms=nms)
    assert len(found[1]) == 0
    assert len(set(found[2][:, 5])) > 1100


@pytest.mark.parametrize("cap", [0, 5])
@pytest.mark.parametrize("nms", ["iou", "diou", "objectness"])
@pytest.mark.parametrize("head", [one_level(), TREE])
def test_an_empty_image_gives_no_rows(head, nms, cap):
    assert len(detect(blank(6), head, nms=nms, max_detections=cap)[0]) == 0


def test_a_constant_map_gives_exactly_the_cap():
    assert len(detect(np.zeros((1, 9, 30, 30)), score=0.1, max_detections=100)[0]) == 100


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_one_file_is_right_at_every_input_size(layout):
    random = np.random.default_rng(2)
    levels = [{"map": "a", "anchors": [(2, 3), (1, 1)]}, {"map": "b", "anchors": [(1, 2)]}]
    head = one_level(anchor_units="cells", layout=layout) | {"levels": levels}
    draft = {
        "source": {"model": "heads.onnx"},
        "image": {"resize": "pad"},
        "head": head,
        "export": {"input": "heads"},
    }
    recipe = complete({}, draft, "test")
    order = (0, 2, 3, 1) if layout == "nhwc" else (0, 1, 2, 3)
    shapes = {n: [(0, c, None, None)[i] for i in order[1:]] for n, c in (("a", 16), ("b", 8))}
    runner = session(assemble(recipe, heads.Shapes(shapes))[0])
    for width, height in [(32, 32), (160, 64), (96, 224)]:
        maps = {
            name: np.float32(random.normal(0, 1, (1, c, height // s, width // s))).transpose(order)
            for name, c, s in (("a", 16, 32), ("b", 8, 16))
        }
        [found] = rows(runner, {**maps, "input_size": np.int64([width, height])})
        read = Heads(lambda names, maps=maps: [maps[name][0] for name in names])
        assert len(found) > 0
        assert_same_rows(
            found, reference.detect(recipe, read, Geometry.without_photo((width, height)))
        )


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_whole_maps_are_only_indexed(layout):
    model = heads.build(recipe_for(one_level(layout=layout)), {"map": np.zeros((1, 7, 7, 7))})
    nodes = [node for graph in graphs_within(model.graph) for node in graph.node]
    assert {node.op_type for node in nodes if "map" in node.input} == {"Gather", "Reshape"}


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (one_level([(1, 1)] * 2), r"7 channels, which is not 2 anchor\(s\) x \(5 \+ classes\)"),
        (one_level(classes=3), "has 7 channels, but .* needs 8"),
        (TREE, "needs 11"),
        (TREE | {"tree": [-1, 1]}, "node 1 needs -1 or an earlier node"),
        (TREE | {"class_map": [6]}, "beyond the tree's 6"),
        (one_level(use_class_map=True), "needs a class_map"),
        (
            {"family": "yolo_v1", "predictions": "map", "boxes_per_cell": 2, "classes": 20},
            "need 1470 values",
        ),
    ],
)
def test_settings_that_do_not_fit_are_refused(head, message):
    with pytest.raises(OrtdetError, match=message):
        heads.build(recipe_for(head), {"map": blank()})
