"""A float16 detector of each family that finds the same two tiny boxes in any photo.

Both lie in the far corner, and have the first and the last class. All values are exact in float16.
"""

import numpy as np
import onnx

from ortdet.graph.builder import Builder

PHOTO_SIDE = 8192
CENTRES = np.array([[8180, 8184], [8184, 8184]])
SIDE = 8.5
BOXES = np.hstack([CENTRES - SIDE / 2, CENTRES + SIDE / 2])
OVERLAP = 4.5 / 12.5

_INPUT = 8
_OBJECTNESS = np.array([[0.875], [0.75]])
_RECIPE = """source.model = "net.onnx"
image = {{ size = 8, channels = "bgr", mean = 0, std = 255 }}
select = {{ score = 0.1, nms = "iou" }}
[head]
family = "{family}"
{head}"""


def write(family, folder, classes, more=""):
    """The recipe's path. `classes` counts any background, and `more` goes into [head]."""
    probabilities = np.zeros(classes)
    probabilities[[0, -1]] = 1, 0.5
    head, tensors = _head(family, probabilities)
    builder = Builder()
    image = builder.input("x", np.float16, ["N", 3, _INPUT, _INPUT])
    pooled = builder.input("pooled", np.float16, ["R", 3, 1, 1]) if "cls" in tensors else None
    outputs = {} if pooled is None else {"features": image.apply("Relu")}
    for name, values in tensors.items():
        source = pooled if name in ("cls", "bbox") else image
        zero = source.apply("ReduceMean", axes=[1, 2, 3], keepdims=0) * 0
        outputs[name] = zero.unsqueeze(*range(1, values.ndim + 1)) + values.astype(np.float16)
    onnx.save(builder.export(outputs), folder / "net.onnx")
    (folder / "net.toml").write_text(_RECIPE.format(family=family, head=f"{head}\n{more}"))
    return folder / "net.toml"


def _head(family, probabilities):
    """The [head] table, and its tensors without their batch axis."""
    scores, classes = _OBJECTNESS * probabilities, len(probabilities)
    fractions = np.hstack([CENTRES, np.full((2, 2), SIDE)]) / PHOTO_SIDE
    plain = 'activation = "none"\n'
    if family == "ssd":
        head = f'scores = "conf"\nboxes = "loc"\npriors = {(BOXES / PHOTO_SIDE).tolist()}'
        return plain + head, {"conf": scores, "loc": np.zeros((2, 4))}
    if family == "detr":
        head = 'scores = "conf"\nboxes = "loc"\nbest_class_only = false\ntop_k = 0'
        return plain + head, {"conf": scores, "loc": fractions}
    if family == "dense":
        head = """predictions = "table"\nlayout = "channels_last"
            box_coding = "centre_size"\nbox_units = "fractions" """
        return plain + head, {"table": np.hstack([fractions, scores])}
    if family == "centernet":
        head = 'heatmap = "hm"\nsizes = "wh"\noffsets = "reg"\nkernel_size = 1'
        maps = {
            "hm": scores,
            "wh": fractions[:, 2:] * 2,
            "reg": fractions[:, :2] * 2 - [[0, 0], [1, 0]],
        }
        return plain + head, {name: values.T[:, None] for name, values in maps.items()}
    if family == "yolo":
        head = f'levels = [{{ map = "map", anchors = {(fractions[:, 2:] * _INPUT).tolist()} }}]'
        fields = np.hstack([fractions * [1, 1, 0, 0], _OBJECTNESS, [probabilities] * 2])
        return plain + head, {"map": fields.reshape(-1, 1, 1)}
    if family == "yolo_v1":
        head = f"""predictions = "vector"\nside = 1\nboxes_per_cell = 2
            classes = {classes}\nsize_coding = "linear" """
        return head, {"vector": np.hstack([probabilities, *_OBJECTNESS, *fractions])}
    head = f"""coding = {{ pixel_offset = 0 }}
        [head.proposal]\n{plain}scores = "objectness"\ndeltas = "moves"\nfeat_stride = 8
        anchors = {(BOXES / PHOTO_SIDE * _INPUT).tolist()}\nmin_size = 0\npost_nms_topn = 2
        [head.roi]\n{plain}pooling = "max"\nfeatures = "features"\ninput = "pooled"
        pooled_size = 1\nscores = "cls"\ndeltas = "bbox"\nclip_before_nms = false"""
    first_stage = {"objectness": _OBJECTNESS[..., None], "moves": np.zeros((8, 1, 1))}
    return head, {**first_stage, "cls": probabilities, "bbox": np.zeros(4)}
