"""Winograd's method equals the runtime's plain convolution."""

import numpy as np
import pytest

from ortdet.optimise import in_float32, winograd
from ortdet.optimise.winograd import Tiling
from tests.support.backbones import Layers, assert_equivalent, backbone, pool, relu


def rewritten(layers, fed, typical):
    feeds = {"input": Layers(1).numbers(*fed) * 3}
    model = backbone(layers, fed[1])
    return assert_equivalent(model, lambda m: in_float32(m, typical, "cpu"), feeds, error=5e-6)


@pytest.mark.parametrize("by_tile", [False, True])
@pytest.mark.parametrize("side", [2, 3, 4])
@pytest.mark.parametrize("seed", range(4))
def test_every_tiling_at_any_size_padding_and_dilation(monkeypatch, side, by_tile, seed):
    net = Layers(seed)
    band, height, width, batch = net.random.integers([1, 7, 7, 1], [30, 24, 24, 4]).tolist()
    geometry = {
        "pads": tuple(net.random.integers(0, 5, 4).tolist()),
        "dilation": tuple(net.random.integers(1, 4, 2).tolist()),
    }
    monkeypatch.setattr(winograd, "_best_tiling", lambda *_: Tiling(side, band, by_tile))
    counts = rewritten(
        lambda x: relu(net.conv(x, 32, 3, **geometry)), (batch, 16, height, width), (1, 16, 9, 9)
    )
    assert (counts["Scan"], counts["Relu"]) == (1, 0)


@pytest.mark.parametrize("fed", [(1, 64, 1, 1), (0, 64, 7, 7), (3, 64, 2, 45)])
def test_maps_smaller_than_a_tile_and_an_empty_batch_of_rois(fed):
    net = Layers()
    assert rewritten(lambda x: net.conv(x, 128, 3), fed, (1, 64, 40, 40))["Scan"] == 1


def test_layers_in_a_row_with_their_activations_and_residuals():
    net = Layers()

    def layers(x):
        y = net.conv(relu(net.conv(x, 128, 3)), 128, 3)
        y = y * y.apply("Sigmoid") + x
        z = net.conv(y, 128, 3)
        clipped = z.apply("Clip", None, 2)
        return [pool(net.conv(clipped, 128, 3).apply("LeakyRelu", alpha=0.3), 1), z]

    assert rewritten(layers, (2, 128, 9, 14), (1, 128, 40, 40))["Scan"] == 4


@pytest.mark.parametrize(
    ("channels", "side", "options"),
    [(16, 100, {}), (256, 3, {}), (128, 40, {"stride": 2}), (128, 40, {"groups": 2})],
)
def test_layers_that_would_not_gain_stay_plain(channels, side, options):
    net = Layers()
    fed, typical = (1, channels, 5, 5), (1, channels, side, side)
    assert not rewritten(lambda x: net.conv(x, channels, 3, **options), fed, typical)["Scan"]


def test_the_file_holds_the_weights_once_and_untransformed():
    model = backbone(lambda x: Layers().conv(x, 256, 3), 256)
    size = model.ByteSize()
    tuned = in_float32(model, (1, 256, 40, 40), "cpu")
    assert "Scan" in [node.op_type for node in tuned.graph.node]
    assert tuned.ByteSize() < 1.02 * size


def test_a_large_mean_costs_no_precision():
    """Maps after a Relu are far from zero mean, which the transforms subtract away."""
    net = Layers()
    model = backbone(lambda x: net.conv(x, 128, 3), 128)
    feeds = {"input": net.numbers(1, 128, 12, 12) + np.float32(100)}
    rewrite = lambda m: in_float32(m, (1, 128, 40, 40), "cpu")  # noqa: E731
    assert assert_equivalent(model, rewrite, feeds, error=5e-6)["Scan"] == 1
