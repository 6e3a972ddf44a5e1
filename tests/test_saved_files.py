"""Every text file that users bring gives the same result however it was saved."""

import json
import re
import sys
from pathlib import Path

import pytest

import ortdet
from ortdet.cli import execute
from ortdet.importers.darknet.plan import read_plan
from ortdet.recipe.labels import read_labels
from ortdet.tools.datasets import read_data_set
from ortdet.tools.inputs import collect
from tests.support.caffe import TINY_SSD
from tests.support.darknet import cfg_text
from tests.support.models import DEMO

HABITS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "trailing blanks": lambda text: text.replace("\n", " \t\n") + "\n\n",
    "tabs": lambda text: "\t" + text.replace("\n", "\n\t").replace(" = ", "\t=\t"),
    "no final newline": str.rstrip,
    "comments": lambda text: "# modèle\n" + text.replace("\n", "\n# une note\n"),
}
REGION = "[convolutional] filters=8 [region] classes=3 anchors=1,2 softmax=1 tree=x.tree map=x.map"
COCO = {
    "images": [{"id": 1, "file_name": "é.jpg"}],
    "categories": [{"id": 1, "name": "café"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}],
}
VOC = """<annotation>\n<object>\n<name>\ncafé\n</name>\n<bndbox>\n<xmin>\n1\n</xmin><ymin>2</ymin>
<xmax>3</xmax><ymax>4</ymax></bndbox></object>\n</annotation>\n"""
BESIDE = {
    "x.tree": "a -1\nb 0\nc 0\n",
    "x.map": "2\n1\n",
    "x.names": "café\ntraffic light\n",
    "x.cfg": cfg_text(REGION),
}


def converted(path, **flags):
    recipe = ortdet.convert(path, input="heads", **flags).metadata.recipe
    return recipe | {"source": None}


def truths(path):
    data = read_data_set(path)
    return [(truth.box, data.categories[truth.category]) for truth in data.truths]


def hierarchy(path):
    return read_plan(path.with_name("x.cfg")).draft


READERS = {
    "toml": ((DEMO / "recipe.toml").read_text(), lambda path: converted(path, from_dir=DEMO)),
    "prototxt": (TINY_SSD, converted),
    "cfg": (BESIDE["x.cfg"], converted),
    "tree": (BESIDE["x.tree"], hierarchy),
    "map": (BESIDE["x.map"], hierarchy),
    "names": (BESIDE["x.names"], read_labels),
    "data": ('classes = 2 # two\nnames = "x.names" ; beside\n', read_labels),
    "pbtxt": ('item {\nname: "café"\nlabel: 1\n}\n', read_labels),
    "txt": ("é.jpg\nb c.png\n", lambda path: [entry.within for entry in collect([str(path)])]),
    "json": (json.dumps(COCO, indent=0, ensure_ascii=False) + "\n", truths),
    "xml": (VOC, lambda path: truths(path.parent)),
}
# These formats have no such comments.
UNCOMMENTED = ("tree", "map", "json", "xml")


@pytest.mark.parametrize("kind", READERS)
def test_a_file_as_people_save_it_gives_the_same_result(tmp_path, kind):
    text, read = READERS[kind]

    def saved(folder, name, text):
        folder.mkdir()
        for other, content in {**BESIDE, name: text}.items():
            (folder / other).write_bytes(content.encode())
        return folder / name

    clean = read(saved(tmp_path / "clean", f"x.{kind}", text))
    assert clean
    # The cfg names its tree and map.
    name = f"x.{kind}" if kind in ("tree", "map") else f"Größe 1.{kind.upper()}"
    for habit, change in HABITS.items():
        if habit != "comments" or kind not in UNCOMMENTED:
            assert read(saved(tmp_path / f"{habit} é", name, change(text))) == clean, habit


@pytest.mark.parametrize("kind", sorted(READERS.keys() - {"xml"}))
def test_utf_16_is_refused_by_cause(tmp_path, kind):
    text, read = READERS[kind]
    for name, content in BESIDE.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    (tmp_path / f"x.{kind}").write_text(text, encoding="utf-16")
    with pytest.raises(ortdet.OrtdetError, match="Save it as UTF-8"):
        read(tmp_path / f"x.{kind}")


def test_reports_survive_a_terminal_that_lacks_a_names_letters(cli, recipe, photos, capsys):
    ortdet.convert(recipe, labels=["café", "猫", "b"]).save("猫.ONNX")
    photo = photos[0].rename("photos/é.png")
    images = [{"id": 1, "file_name": photo.name}]
    Path("a.json").write_text(json.dumps(COCO | {"images": images}))
    sys.stdout.reconfigure(encoding="ascii")
    for words in (
        ["eval", "猫.ONNX", "a.json", "--images", "photos"],
        ["verify", "猫.ONNX", photo, "--from", recipe.parent],
        ["bench", "猫.ONNX", "--seconds", 0],
        ["inspect", "猫.ONNX"],
    ):
        assert execute(list(map(str, words))) == 0
        assert re.search(r"\\xe9|\\u732b", capsys.readouterr().out)
    # A recipe with other letters would be a wrong one.
    assert execute(["inspect", "猫.ONNX", "--recipe"]) == 1
    assert "PYTHONUTF8=1" in capsys.readouterr().err
