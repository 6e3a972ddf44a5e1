"""One image, made ready for both the file and the reference, whatever the file is fed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ortdet.contract import names
from ortdet.converter.assemble import free_name
from ortdet.heads.faster_rcnn import FasterRcnn
from ortdet.recipe.schema import Recipe
from ortdet.reference import faster_rcnn
from ortdet.reference.common import Array, Geometry, Heads
from ortdet.reference.preprocess import preprocess
from ortdet.tools.verification.expected import Expected
from ortdet.tools.verification.original import Original
from ortdet.tools.verification.subject import Subject

# A file that is not fed photos need not know its normalisation. Any tensor tests it.
_STAND_INS = {"channels": "rgb", "mean": (0.0,), "std": (255.0,)}


@dataclass(frozen=True)
class Trial:
    feeds: Mapping[str, Array]
    """For the file."""
    tensor: Array
    """The network's input, without a batch axis."""
    expected: Expected
    raw: Mapping[str, Array]
    """The plain backbone's heads that the reference has read."""

    def from_tensor(self, tensor: Array, original: Original) -> "Trial":
        """The same, with the reference starting from another input tensor."""
        heads, raw = original.heads(tensor)
        return Trial(self.feeds, tensor, replace(self.expected, heads=heads), raw)


def unknown_normalisation(recipe: Recipe) -> dict[str, object]:
    return {key: value for key, value in _STAND_INS.items() if getattr(recipe.image, key) is None}


def prepare(photo: Array, recipe: Recipe, original: Original, subject: Subject) -> Trial:
    settings = recipe.image.model_copy(update=unknown_normalisation(recipe))
    tensor, geometry = preprocess(photo, settings)
    tensor = np.ascontiguousarray(tensor, np.float32)
    heads, raw = original.heads(tensor)
    if recipe.export.input == "image":
        return Trial({names.IMAGE: photo[None]}, tensor, Expected(recipe, heads, geometry), raw)

    scale = geometry.zoom[0] if names.IMAGE_SCALE in subject.optional else 1
    geometry = Geometry.without_photo(geometry.input_size, scale)
    expected = Expected(recipe, heads, geometry)
    offered: dict[str, Array] = {
        names.IMAGE_SCALE: np.array([scale], np.float32),
        names.INPUT_SIZE: np.array(geometry.input_size, np.int64),
    }
    if recipe.export.input == "tensor":
        offered[subject.inputs[0]] = tensor[None]
    else:
        offered |= _head_feeds(expected, raw)
    feeds = {name: offered[name] for name in subject.inputs + subject.optional if name in offered}
    return Trial(feeds, tensor, expected, raw)


def _head_feeds(expected: Expected, raw: Mapping[str, Array]) -> dict[str, Array]:
    """Everything that the reference reads, under the names that the file's inputs may have."""
    heads, head = expected.heads, expected.recipe.head
    feeds: dict[str, Array] = {}

    def second_stage(inputs: Mapping[str, Array], wanted: Sequence[str]) -> Sequence[Array]:
        assert heads.second_stage is not None
        results = heads.second_stage(inputs, wanted)
        feeds.update(zip(wanted, results, strict=True))
        return results

    replace(expected, heads=Heads(heads.read, second_stage)).rows()
    feeds |= {name: array[None] for name, array in raw.items()}
    if isinstance(head, FasterRcnn) and head.roi is not None:
        # The file is the last stage alone, so it is also fed the proposals.
        rois = faster_rcnn.proposals(head, heads, expected.geometry)
        feeds[names.ROIS] = rois[None].astype(np.float32)
    return {free_name(name): array for name, array in feeds.items()} | feeds
