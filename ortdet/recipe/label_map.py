"""Caffe's label maps."""

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

from ortdet.contract.errors import OrtdetError

# Above the 21,843 of ImageNet-21k.
_MAX_CLASS_ID = 100_000

_LABEL_MAP_SCHEMA = """
name: "label_map.proto"
message_type {
  name: "Item"
  field { name: "name" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
  field { name: "label" number: 2 label: LABEL_OPTIONAL type: TYPE_INT32 }
  field { name: "display_name" number: 3 label: LABEL_OPTIONAL type: TYPE_STRING }
}
message_type {
  name: "LabelMap"
  field { name: "item" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Item" }
}
"""


def read_label_map(path: Path, text: str) -> tuple[dict[int, str], dict[int, str]]:
    """By class id: the name to show, and the `name` itself."""
    try:
        items = text_format.Parse(text, _label_map_type()()).item
    except text_format.ParseError as error:
        raise OrtdetError(f"{path} is not a valid Caffe label map: {error!s:.300}") from error
    names: dict[int, str] = {}
    for position, item in enumerate(items, 1):
        name = item.display_name or item.name
        if not name or not item.HasField("label") or not 0 <= item.label <= _MAX_CLASS_ID:
            raise OrtdetError(
                f"{path}: item {position} needs a name, and a label from 0 to {_MAX_CLASS_ID}."
            )
        # Several names may share a label, to merge classes in training. Caffe shows the first.
        names.setdefault(item.label, name)
    keys = {item.label: item.name for item in reversed(items) if item.name}
    return names, keys


@cache
def _label_map_type() -> Any:
    schema = text_format.Parse(_LABEL_MAP_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["LabelMap"]
