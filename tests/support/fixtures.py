"""The tiny SSD, pictures for it, and the command line, for any test."""

from functools import partial

import pytest

import ortdet
from tests.tools.support import LABELS, call, picture, save, write_recipe


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def model(recipe):
    return ortdet.convert(recipe, labels=LABELS).save(recipe.with_name("model.onnx"))


@pytest.fixture(scope="session")
def nameless(recipe):
    return ortdet.convert(recipe).save(recipe.with_name("nameless.onnx"))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Calls `ortdet` in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    return partial(call, capsys)


@pytest.fixture
def photos(tmp_path):
    return [save(tmp_path / "photos" / f"{name}.png", picture(i)) for i, name in enumerate("abc")]
