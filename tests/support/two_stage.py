"""A Faster R-CNN without a backbone: its maps are inputs, and its RoI head is one matrix."""

import numpy as np

from ortdet.converter.assemble import assemble
from ortdet.recipe.draft import complete
from tests.support.heads import assert_every_form_gives, in_form, with_extras


class FedMaps:
    input_name = "input"
    opset = 17

    def __init__(self, maps, weights):
        self.maps = maps
        self.weights = weights

    def compute(self, feeds, wanted):
        fed = next(iter(feeds.values()))
        if "pooled" in feeds:
            return [fed.apply("Flatten").apply("MatMul", self.weights[name]) for name in wanted]
        shapes = {name: ["N", *self.maps[name].shape[1:]] for name in wanted}
        return [fed.builder.input(name, np.float32, shapes[name]) for name in wanted]


def recipe_for(head, size, export=None, **select):
    draft = {
        "source": {"model": "two_stage.onnx"},
        "image": {"size": size},
        "head": {"family": "faster_rcnn", **head},
        "select": select,
        "export": {"input": "tensor", **(export or {})},
    }
    return complete({}, draft, "test")


def assert_equals_reference(recipe, maps, weights=None, scale=1.0):
    maps = {name: np.ascontiguousarray(array, np.float32) for name, array in maps.items()}

    def roi_head(feeds, wanted):
        return [
            feeds["pooled"].reshape(len(feeds["pooled"]), -1) @ weights[name] for name in wanted
        ]

    wanted = with_extras(in_form(recipe, indices=True), maps, roi_head, scale)

    def build(form):
        return assemble(form, FedMaps(maps, weights))[0]

    return assert_every_form_gives(
        wanted, recipe, build, maps, {"image_scale": scale}, pixels=5e-3, score=2e-5
    )
