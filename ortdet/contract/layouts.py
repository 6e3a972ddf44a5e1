"""The output layouts that put all of a detection into one row."""

from dataclasses import dataclass
from typing import Literal

Outputs = Literal["detections", "caffe7", "flat7", "yolo6", "centernet6"]


@dataclass(frozen=True)
class Table:
    output: str
    columns: tuple[str, ...]
    """Of `image`, `box` (four values), `score` and `class`."""
    leading_axes: int = 0
    """Axes of length 1 in front."""
    relative: bool = False
    """Boxes are fractions of the image."""
    best_first: bool = False
    """Rows are ordered by score across the batch, and not by image first."""

    @property
    def flat(self) -> bool:
        """One list of real rows for the whole batch; otherwise K rows per image."""
        return "image" in self.columns

    def position(self, column: str) -> int:
        before = self.columns[: self.columns.index(column)]
        return len(before) + 3 * ("box" in before)


TABLES: dict[str, Table] = {
    "caffe7": Table("detection_out", ("image", "class", "score", "box"), 2, relative=True),
    "flat7": Table("flat_predictions", ("image", "box", "score", "class"), best_first=True),
    "yolo6": Table("output0", ("box", "score", "class")),
    "centernet6": Table("detections", ("class", "score", "box")),
}


def gives_fractions(outputs: str, relative: bool) -> bool:
    """Whether boxes are fractions of the image, given a recipe's `export` keys of these names."""
    return relative or (outputs in TABLES and TABLES[outputs].relative)
