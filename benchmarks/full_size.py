"""Photo to boxes for well-known detectors at full size, with random weights. Needs Linux."""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import ortdet
from benchmarks import caffe_weights, darknet_weights, photo
from benchmarks.pipelines import PEERS
from benchmarks.timing import markdown

# Each recipe's definition in the corpus.
_MODELS = {
    "mobilenet-ssd": "caffe/mobilenet_ssd_voc_merged.prototxt",
    "ssd300": "caffe/ssd300_vgg16_voc.prototxt",
    "yolov2": "darknet/yolov2.cfg",
    "yolov3-tiny": "darknet/yolov3-tiny.cfg",
    "yolov3": "darknet/yolov3.cfg",
    "yolov4-tiny": "darknet/yolov4-tiny.cfg",
    "yolov4": "darknet/yolov4.cfg",
}
# The deepest would otherwise score thousands of boxes at 1.
_HEAD_GAINS = {"yolov3": 0.4, "yolov4": 1}
_BOXES = 30
# Random weights make some boxes far larger than the photo, and their errors with them.
_TOLERANCE = 2e-3
_LOAD = """
import sys, time, numpy
from ortdet import Detector
start = time.perf_counter()
detector = Detector(sys.argv[1], "cpu", 1)
print(time.perf_counter() - start)
detector(numpy.zeros((480, 640, 3), numpy.uint8), score=1)
print(next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) / 1000)
"""


def _write(name: str, folder: Path) -> Path:
    """The files that the model's recipe names; gives the recipe."""
    recipe = photo.REPOSITORY / "convert" / f"{name}.toml"
    settings = tomllib.loads(recipe.read_text("utf-8"))
    model, weights = (folder / settings["source"][key] for key in ("model", "weights"))
    shutil.copy(photo.CORPUS / "definitions" / _MODELS[name], model)
    if model.suffix == ".cfg":
        darknet_weights.write_random_weights(model, weights, head_gain=_HEAD_GAINS.get(name, 2))
    else:
        pixels = cv2.resize(photo.scene(photo.CASES[0], name), (300, 300))
        sample = (pixels - np.array(settings["image"]["mean"])) / settings["image"]["std"]
        caffe_weights.write_random_weights(model, weights, sample.T[None].astype(np.float32))
    return recipe


def _load(converted: ortdet.Converted, folder: Path) -> list[float]:
    """Seconds to load it, and peak MB after one photo, in a process of its own."""
    command = [sys.executable, "-c", _LOAD, str(converted.save(folder / "model.onnx"))]
    return [float(word) for word in subprocess.check_output(command).split()]


def _measure(name: str, case: photo.Case, seconds: float) -> tuple[photo.Times, list[float]]:
    """At the threshold that leaves an ordinary number of boxes, with the peers' plain NMS."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # OpenCV's [region] layer always suppresses at 0.4.
        convert = partial(
            ortdet.convert,
            _write(name, folder),
            from_dir=folder,
            nms="iou",
            iou=0.4,
            resize="stretch",
        )
        plain = convert(score=1e-3, max_detections=_BOXES, rewrite=False)
        scores = ortdet.Detector(plain.to_bytes(), "cpu")(photo.scene(case, name)).scores
        widest_gap = _BOXES // 2 + np.diff(scores[_BOXES // 2 :]).argmin()
        converted = convert(score=float(scores[widest_gap : widest_gap + 2].mean()))
        times = photo.time_model(name, converted, folder, [case], seconds, _TOLERANCE)[case]
        return times, [*_load(converted, folder), *_load(plain, folder)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.full_size", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--seconds", type=float, default=1, help="for each rival")
    options = parser.parse_args()
    results = {name: _measure(name, photo.CASES[0], options.seconds) for name in options.models}
    leads = {name: photo.leads(times) for name, (times, _) in results.items()}
    rows = [[name, *times.values(), *leads[name]] for name, (times, _) in results.items()]
    means = map(statistics.geometric_mean, zip(*leads.values(), strict=True))
    rows.append(["Geometric mean", *[None] * (1 + len(PEERS)), *means])
    print(markdown(["ms, 640x480", photo.OURS, *PEERS, "x OpenCV", "x fastest"], rows), end="\n\n")
    header = ["Model", "Load, s", "Peak MB", "With `--no-rewrite`: load, s", "peak MB"]
    print(markdown(header, [[name, *costs] for name, (_, costs) in results.items()]))


if __name__ == "__main__":
    main()
