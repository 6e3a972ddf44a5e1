import numpy as np
import pytest

from ortdet.contract.errors import OrtdetError
from tests.support.heads import (
    assert_equals_reference,
    build,
    choose,
    random_scores,
    random_select,
    recipe_for,
    seeds,
)
from tests.support.running import assert_same_rows, session

DETR = {"family": "detr", "scores": "logits", "boxes": "pred_boxes", "activation": "softmax"}


@pytest.mark.parametrize("seed", seeds(40))
def test_any_options_equal_the_reference(seed):
    random = np.random.default_rng(seed)
    activation = choose(random, "softmax", "sigmoid", "none")
    flags = [False, True] if activation == "none" else [None, False, True]
    head = DETR | {
        "activation": activation,
        "no_object": choose(random, *flags),
        "best_class_only": choose(random, *flags),
        "top_k": choose(random, None, 0, 7),
        "extras": {"raw": "pred_boxes"} if seed % 2 else {},
    }
    batch = choose(random, 1, 3)
    tensors = {
        "logits": random_scores(random, (batch, 30, choose(random, 2, 6)), activation),
        "pred_boxes": random.random((batch, 30, 4)),
    }
    assert_equals_reference(recipe_for(head, (300, 200), **random_select(random)), tensors)


def two_queries(activation, probabilities):
    logits = np.log(probabilities)
    if activation == "sigmoid":
        logits -= np.log1p(-np.array(probabilities))
    tensors = {"logits": [logits], "pred_boxes": [[[0.5, 0.5, 0.2, 0.4], [0.1, 0.2, 0.4, 0.2]]]}
    recipe = recipe_for(DETR | {"activation": activation}, (200, 100), score=0.05)
    return assert_equals_reference(recipe, tensors)[0]


def test_detr_reports_each_querys_best_class_even_where_no_object_wins():
    found = two_queries("softmax", [[0.1, 0.3, 0.6], [0.5, 0.4, 0.1]])
    assert_same_rows(found, [[-20, 10, 60, 30, 0.5, 0], [80, 30, 120, 70, 0.3, 1]])


def test_rt_detr_reports_as_many_pairs_as_there_are_queries():
    found = two_queries("sigmoid", [[0.1, 0.3, 0.6], [0.7, 0.4, 0.8]])
    assert_same_rows(found, [[-20, 10, 60, 30, 0.8, 2], [-20, 10, 60, 30, 0.7, 0]])


def test_extras_and_indices_name_the_query():
    random = np.random.default_rng(0)
    widths = {"logits": 3, "pred_boxes": 4, "hidden": 5}
    tensors = {name: random.random((2, 9, n), np.float32) for name, n in widths.items()}
    recipe = recipe_for(DETR | {"extras": {"state": "hidden"}}, export={"indices": True}, score=0)
    wanted = ["detection_indices", "detection_state"]
    indices, states = session(build(recipe, tensors)).run(wanted, tensors)
    powers = np.exp(tensors["logits"])
    order = np.argsort(-powers[..., :2].max(axis=2) / powers.sum(axis=2))
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(
        states, np.take_along_axis(tensors["hidden"], order[..., None], 1)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "none"}, "set no_object and best_class_only"),
        ({"scores": "pred_boxes", "boxes": "logits"}, "swapped"),
        ({"classes": 3}, "says 3 classes"),
        ({"extras": {"state": "other"}}, "the same queries"),
        ({"top_k": 10**20}, "less than or equal to 10000000"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(changes, message):
    shapes = {"logits": (1, 9, 3), "pred_boxes": (1, 9, 4), "other": (1, 8, 2)}
    with pytest.raises(OrtdetError, match=message):
        build(recipe_for(DETR | changes), {name: np.zeros(s) for name, s in shapes.items()})
