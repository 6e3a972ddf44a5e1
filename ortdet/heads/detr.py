"""DETR and its descendants: each query gives one box, and nothing needs suppressing."""

from functools import partial
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ortdet.contract.errors import OrtdetError
from ortdet.graph import boxes, screen, shortlist
from ortdet.graph.candidates import Candidates
from ortdet.graph.tensor import Tensor, describe
from ortdet.heads import base
from ortdet.heads.base import Detected, Head, Scene


class Detr(Head):
    """Class scores and a box for each of a fixed set of queries."""

    family: Literal["detr"] = "detr"
    scores: str
    """[N, queries, classes], with one more column for `no_object`."""
    boxes: str
    """[N, queries, 4]: centre x, centre y, width, height, as fractions of the network's input."""
    activation: screen.Activation
    """`softmax` for DETR, `sigmoid` for RT-DETR; `none` if `scores` already are probabilities."""
    no_object: bool | None = None
    """The last column is no class. Default: true with `softmax`, false with `sigmoid`."""
    best_class_only: bool | None = None
    """A query reports its best class alone. Default: true with `softmax`, false with `sigmoid`."""
    top_k: int | None = Field(None, ge=0, le=10_000_000)
    """The best pairs of query and class that count; 0 for all. Default: the number of queries."""
    classes: PositiveInt | None = None
    """The class count, without `no_object`. Default: what `scores` holds."""
    extras: dict[str, str] = Field(default_factory=dict)
    """Further tensors [N, queries, D] by name, each read into the output `detection_<name>`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.activation == "none" and None in (self.no_object, self.best_class_only):
            raise ValueError(
                'with activation "none", set no_object and best_class_only: both are true for '
                "DETR, and false for RT-DETR"
            )
        return self

    def select_defaults(self) -> dict[str, Any]:
        return {"score": 0.5, "nms": "none", "iou": 0.5}

    def detect(self, scene: Scene) -> Detected:
        tensors = self._tensors(scene)
        scores = tensors[self.scores]
        _, queries, columns = scores.shape
        assert columns is not None
        classes = columns - self._or_softmax(self.no_object)
        if classes == 0:
            raise OrtdetError(f'"{self.scores}" has one column, so it cannot have a no_object one.')
        base.require_class_count(self.scores, classes, self.classes)
        no_object = classes if classes < columns else None
        best_only = self._or_softmax(self.best_class_only)
        if self.top_k is None and queries is None and not best_only:
            raise OrtdetError(
                f'The number of queries in "{self.scores}" changes with the input. Set head.top_k.'
            )

        def read(name: str, ids: Tensor) -> Tensor:
            return tensors[name].reshape(-1, tensors[name].size(2)).take(ids // columns)

        def decode(ids: Tensor) -> Tensor:
            corners = boxes.from_centre(*boxes.halves(read(self.boxes, ids)))
            return corners * boxes.twice(scene.frame.input_size)

        candidates = Candidates(
            screen.by_class(scores, self.activation, no_object),
            decode,
            classes=lambda ids: ids % columns,
            accept=shortlist.is_best_class(scores, no_object) if best_only else None,
            one_class=classes == 1,
        )
        top_k = queries if self.top_k is None else self.top_k or None
        return Detected(
            scene.select(candidates, scene.rules_with(top_k=top_k)),
            classes,
            extras={key: partial(read, name) for key, name in self.extras.items()},
            source_index=lambda ids: ids // columns % scores.size(1),
        )

    def _or_softmax(self, choice: bool | None) -> bool:
        return self.activation == "softmax" if choice is None else choice

    def _tensors(self, scene: Scene) -> dict[str, Tensor]:
        names = [self.scores, self.boxes, *self.extras.values()]
        tensors = dict(zip(names, scene.read(names), strict=True))
        scores = tensors[self.scores]
        for name, tensor in tensors.items():
            if tensor.rank != 3 or tensor.shape[2] is None or tensor.shape[1] != scores.shape[1]:
                raise OrtdetError(
                    f'"{name}" has shape {describe(tensor.shape)}, but this head needs '
                    "[N, queries, values], with the same queries in every tensor."
                )
        if tensors[self.boxes].shape[2] != 4:
            raise OrtdetError(
                f'"{self.boxes}" has shape {describe(tensors[self.boxes].shape)}, but a box has 4 '
                "values. Are scores and boxes swapped?"
            )
        base.require_unactivated(self.scores, scores, self.activation)
        return tensors
