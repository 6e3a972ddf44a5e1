"""Timing a converted file as `Detector` runs it."""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortdet.contract import names
from ortdet.runtime.detector import Detector
from ortdet.runtime.presize import shrink
from ortdet.runtime.session import open_session, session_options
from ortdet.tools.stage_names import RESIZE, STAGES, stage_of

_WARM_UP_CALLS = 3
_FEWEST_CALLS = 5
_PROFILED_CALLS = 10


@dataclass(frozen=True)
class Timing:
    device: str
    batch: int
    detections: int
    """In each photo."""
    calls: int
    latency_ms: dict[str, float]
    """Of one call, by percentile."""
    photos_per_second: float
    stages_ms: dict[str, float]
    """The median call, split by stage."""


def measure(
    model: Path,
    photo: NDArray[Any],
    *,
    device: str = "auto",
    threads: int | None = None,
    batch: int = 1,
    seconds: float = 3,
) -> Timing:
    """Time calls on `batch` copies of a decoded photo."""
    detector = Detector(model, device, threads)
    photos = [photo] * batch
    taken = _times(lambda: detector(photos), seconds)
    median = float(np.median(taken))
    shrinking = float(np.median(_times(lambda: shrink(photo, detector.metadata), 0))) * batch
    shrinking = min(shrinking, median)
    on_cpu = detector.device == "cpu"
    images = np.stack([shrink(photo, detector.metadata)] * (1 if on_cpu else batch))
    shares = _shares(model, images, "cpu" if on_cpu else device, threads)
    stages = {stage: share * (median - shrinking) for stage, share in shares.items()}
    stages[RESIZE] += shrinking
    return Timing(
        device=detector.device,
        batch=batch,
        detections=len(detector(photo)),
        calls=len(taken),
        latency_ms={f"p{p}": float(np.percentile(taken, p)) for p in (50, 90, 99)},
        photos_per_second=batch * 1000 / float(np.mean(taken)),
        stages_ms=stages,
    )


def _times(call: Callable[[], object], seconds: float) -> list[float]:
    """The ms that each call took."""
    for _ in range(_WARM_UP_CALLS):
        call()
    taken: list[float] = []
    now = time.perf_counter()
    deadline = now + seconds
    while len(taken) < _FEWEST_CALLS or now < deadline:
        start = now
        call()
        now = time.perf_counter()
        taken.append((now - start) * 1000)
    return taken


def _shares(
    model: Path, images: NDArray[Any], device: str, threads: int | None
) -> dict[str, float]:
    """Each stage's part of the time that ONNX Runtime's profiler gives to the operators."""
    options = session_options(threads)
    options.enable_profiling = True
    with tempfile.TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = open_session(model, str(model), device, threads, options=options)
        for _ in range(_PROFILED_CALLS):
            session.run(None, {names.IMAGE: images})
        events = json.loads(Path(session.end_profiling()).read_text("utf-8", errors="replace"))
    by_node: dict[str, list[float]] = {}
    for event in events:
        # A Loop's or If's time is that of the nodes in its body again.
        is_leaf = event.get("args", {}).get("op_name") not in ("If", "Loop", "Scan")
        if event["name"].endswith("_kernel_time") and is_leaf:
            by_node.setdefault(event["name"], []).append(event["dur"])
    spent = dict.fromkeys(STAGES, 0.0)
    for name, durations in by_node.items():
        spent[stage_of(name)] += float(np.median(durations)) * len(durations)
    return {stage: value / (sum(spent.values()) or 1) for stage, value in spent.items()}
