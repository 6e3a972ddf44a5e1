"""Damages valid files at random. The only failure allowed is our own error.

`python -m tests.fuzz KIND SECONDS` runs one reader for that much CPU time.
"""

import contextlib
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np

import ortdet
from benchmarks import generated
from ortdet import importers
from ortdet.recipe.labels import read_labels
from ortdet.recipe.schema import Source
from tests.support.darknet import cfg_text, write_model

ODD_WORDS = [
    *["0", "-1", "1", "2", "3", "0.5", "-0.0", "65536", "99999999999999999999", "1e39", "1e-46"],
    *["nan", "inf", "true", '""', '"x"', "[]", "[[]]", "[1, 2]", "{}", "../x", "é", "\0", ""],
    *["#", "# x", "\ufeff"],
]
CFGS = [
    """[convolutional] batch_normalize=1 filters=4 size=3 stride=2 pad=1 activation=mish
    [maxpool] size=2 stride=1 [shortcut] from=-2 activation=linear [upsample] stride=2
    [route] layers=-1 groups=2 group_id=1 [convolutional] filters=14 activation=linear
    [yolo] classes=2 num=3 mask=0,2 anchors=4,5,6,7,8,9 scale_x_y=1.1 nms_kind=diounms""",
    """[convolutional] filters=4 size=3 activation=leaky [reorg] stride=2 [convolutional] filters=8
    [region] classes=3 anchors=1,2 softmax=1 tree=x.tree map=x.map""",
    """[convolutional] filters=4 size=3 stride=2 groups=1 dilation=1 [avgpool]
    [scale_channels] from=-2 [local] size=3 stride=2 pad=1 [connected] output=28
    [detection] side=2 classes=2 coords=4""",
]
LABELS = {
    "a.names": "person\ntraffic light\ncafé\n",
    "a.prototxt": 'item { name: "none" label: 0 }\nitem { name: "1" label: 1 display_name: "b" }\n',
    "a.data": "classes = 3\nnames = data/x.names\n",
}


def damage_text(random, text):
    pieces = re.split(r'("[^"\n]*"|-?[\w.]+|\n)', text)
    for _ in range(random.integers(1, 3)):
        at, other = random.integers(len(pieces) // 2, size=2) * 2 + 1
        choices = [random.choice(ODD_WORDS)] * 4 + [pieces[other], pieces[at] * 2, pieces[at] + "0"]
        pieces[at] = choices[random.integers(len(choices))]
    lines = "".join(pieces).encode().splitlines(keepends=True) or [b""]
    if random.random() < 0.3:
        at, other = random.integers(len(lines), size=2)
        lines[at] = [b"", lines[other], lines[at] * 2, lines[at][:-3], b"\xff"][random.integers(5)]
    return b"".join(lines)


def damage_bytes(random, data):
    damaged = np.frombuffer(data * 2, np.uint8)[
        : max(1, len(data) + random.choice([0, 0, 0, -3, 4, -len(data) // 2]))
    ].copy()
    places = random.integers(len(damaged), size=3) // random.choice([1, len(damaged) // 20 + 1])
    damaged[places] = random.choice([0, 127, 128, 255, random.integers(256)], 3)
    return damaged.tobytes()


def _cfgs(folder):
    (folder / "x.tree").write_text("a -1\nb 0\nc 0\n")
    (folder / "x.map").write_text("2\n1\n")
    return [
        (folder / "a.cfg", cfg_text(body), lambda p: ortdet.convert(p, input="heads"))
        for body in CFGS
    ]


def _weights(folder):
    cfg, weights = write_model(folder, cfg_text(CFGS[0]))
    return [
        (
            weights,
            weights.read_bytes(),
            lambda p: importers.load(Source(model=cfg.name, weights=p.name), folder),
        )
    ]


def _labels(folder):
    (folder / "x.names").write_text("a\nb\nc\n")
    return [(folder / name, text, read_labels) for name, text in LABELS.items()]


def _recipes(folder):
    paths = [generated.write(family, folder, classes=2) for family in generated.FAMILIES]
    return [
        (path, path.read_text().replace("256, 256", "32, 32"), ortdet.convert) for path in paths
    ]


# Each gives a list of: where to write, the valid content, and the reader.
KINDS = {"cfg": _cfgs, "weights": _weights, "labels": _labels, "recipe": _recipes}


def attempt(samples, seed):
    """Whether the reader accepted one damaged file."""
    random = np.random.default_rng(seed)
    path, content, read = samples[seed % len(samples)]
    path.write_bytes((damage_text if isinstance(content, str) else damage_bytes)(random, content))
    try:
        read(path)
    except ortdet.OrtdetError:
        return False
    return True


def main(kind, seconds):
    seed = accepted = failed = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(KeyboardInterrupt):
        samples = KINDS[kind](Path(folder))
        while (start := time.process_time()) < float(seconds):
            try:
                accepted += attempt(samples, seed)
                assert time.process_time() - start < 20, "too slow"
            except Exception:
                failed += 1
                print(f"Seed {seed}:", traceback.format_exc(limit=-3), flush=True)
            seed += 1
    spent = f"{time.process_time():.0f} s"
    print(f"{kind}: {seed} files in {spent}, {accepted} accepted, {failed} failures")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
