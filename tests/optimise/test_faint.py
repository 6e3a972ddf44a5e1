"""Channels go only where the weights prove that they change nothing."""

import numpy as np
import pytest

from ortdet.importers.layers import convolution
from ortdet.optimise import in_float32
from tests.support.backbones import Layers, assert_equivalent, backbone, relu

FAINT = np.arange(64) % 3 == 0


def channels_left(change, size=1, activation=relu, loud_input=1):
    """Of an inverted residual block with 64, whose weights `change` edits in place."""
    net = Layers()
    weights = {
        "expand": net.numbers(64, 16, 1, 1),
        "expand_bias": net.numbers(64),
        "depthwise": net.numbers(64, 1, 3, 3),
        "depthwise_bias": net.numbers(64),
        "project": net.numbers(16, 64, size, size),
    }
    change(**weights)

    def layers(x):
        x = activation(convolution(x, weights["expand"], weights["expand_bias"]))
        x = convolution(
            x, weights["depthwise"], weights["depthwise_bias"], groups=64, pads=(1,) * 4
        )
        return convolution(activation(x), weights["project"], None, pads=(size // 2,) * 4)

    widths = []

    def rewrite(model):
        model = in_float32(model, (1, 16, 8, 8), "cpu")
        widths.extend(t.dims[0] for t in model.graph.initializer if t.dims[1:] == [1, 3, 3])
        return model

    values = net.numbers(2, 16, 7, 9)
    values[:, 0] *= loud_input
    assert_equivalent(backbone(layers, 16), rewrite, {"input": values}, error=2e-6)
    return sum(widths)


def test_channels_that_are_faint_only_through_all_three_layers():
    def change(expand, expand_bias, depthwise, depthwise_bias, project):
        for values in (expand, expand_bias, depthwise, depthwise_bias):
            values[FAINT] *= 1e-3
        project[:, FAINT] *= 1e-3

    assert channels_left(change) == 48


@pytest.mark.parametrize(
    "activation",
    [relu, lambda x: x.apply("Clip", 0, 0.5), lambda x: x.apply("LeakyRelu", alpha=0.2)],
)
@pytest.mark.parametrize(("size", "left"), [(1, 48), (3, 64)])
def test_a_steady_channel_joins_the_bias_unless_padding_shows_it(activation, size, left):
    def change(depthwise, depthwise_bias, **_):
        depthwise[FAINT] = 0
        depthwise_bias[FAINT] += 1.5

    assert channels_left(change, size, activation) == left


def test_a_steady_channel_that_padding_makes_vary_stays():
    def change(expand, expand_bias, **_):
        expand[FAINT], expand_bias[FAINT] = 0, 1

    assert channels_left(change) == 64


def test_tiny_weights_stay_if_a_later_layer_makes_up_for_them():
    def change(expand, expand_bias, depthwise, **_):
        expand[FAINT] *= 1e-9
        expand_bias[FAINT] *= 1e-9
        depthwise[FAINT] *= 1e9

    assert channels_left(change) == 64


def test_tiny_weights_stay_if_they_alone_read_an_input():
    def change(expand, expand_bias, **_):
        expand[FAINT] *= 1e-9
        expand_bias[FAINT] = 0
        expand[~FAINT, 0] = 0

    assert channels_left(change, loud_input=1e9) == 64


def test_a_dead_channel_with_huge_weights_makes_no_other_look_faint():
    def change(expand, expand_bias, depthwise_bias, **_):
        expand[1] *= 1e15
        expand_bias[1], depthwise_bias[1] = 1e15, -1e30

    assert channels_left(change) == 64
