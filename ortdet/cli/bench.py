"""`ortdet bench`"""

import math
from dataclasses import asdict
from importlib.resources import files
from json import dumps
from pathlib import Path

import cv2

from ortdet.cli.options import Switch, width_and_height
from ortdet.contract.errors import UsageError
from ortdet.runtime.images import decode_image, read_image
from ortdet.tools.bench import Timing, measure
from ortdet.tools.layout import show
from ortdet.tools.placement import placement

_DEFAULT_SIZE = (640, 480)
_MAX_PIXELS = 2**30


def bench(
    model: Path,
    photo: Path | None = None,
    /,
    *,
    size: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    batch: int = 1,
    seconds: float = 3,
    json: Switch = False,
) -> None:
    """Time a converted file from a decoded photo to boxes, and split the time by stage.

    On CUDA, also report which nodes run where, and which copies the runtime inserts.

    Parameters
    ----------
    model
        A converted file.
    photo
        A typical photo, since post-processing depends on what is in it. Default: the demo's.
    size
        Stretch the photo to WxH first. Default: its own size, or 640x480 for the demo's.
    device
        cpu, cuda, cuda:N, or auto, which falls back to the CPU.
    threads
        ONNX Runtime's threads. Default: one per physical core.
    batch
        Photos in each call.
    seconds
        How long to measure.
    json
        Print the figures as JSON.
    """
    if batch < 1:
        raise UsageError(f"--batch must be at least 1, not {batch}.")
    if not 0 <= seconds < math.inf:
        raise UsageError(f"--seconds must be 0 or more, not {seconds}.")
    if photo is None:
        image = decode_image((files("ortdet") / "demo" / "scene.jpg").read_bytes(), "The demo")
    else:
        image = read_image(photo)
    own = _DEFAULT_SIZE if photo is None else (image.shape[1], image.shape[0])
    width, height = width_and_height(size) or own
    if width * height * batch > _MAX_PIXELS:
        raise UsageError(f"{batch} photo(s) of {width}x{height} are over {_MAX_PIXELS} pixels.")
    if threads is not None and threads > 0:
        cv2.setNumThreads(threads)
    image = cv2.resize(image, (width, height))
    timing = measure(model, image, device=device, threads=threads, batch=batch, seconds=seconds)
    placed = placement(model, device.replace("auto", "cuda")) if timing.device == "cuda" else None
    if json:
        report = {"size": [width, height], "threads": threads, **asdict(timing)}
        show(dumps(report | ({"placement": asdict(placed)} if placed else {})))
    else:
        workers = "" if threads is None else f", {threads} thread(s)"
        show(
            f"{model.name} on {timing.device}{workers}: {batch} photo(s) of {width}x{height} a call"
        )
        show(_describe(timing) + (f"\n\n{placed.report()}" if placed else ""))


def _describe(timing: Timing) -> str:
    median = timing.latency_ms["p50"]
    latency = ", ".join(f"{name} {ms:.2f} ms" for name, ms in timing.latency_ms.items())
    lines = [
        f"{'latency':<17}{latency} ({timing.calls} calls)",
        f"{'throughput':<17}{timing.photos_per_second:.1f} photos/s",
        *(f"{name:<17}{ms:.2f} ms ({ms / median:.0%})" for name, ms in timing.stages_ms.items()),
        f"{'detections':<17}{timing.detections} a photo",
    ]
    return "\n".join(lines)
