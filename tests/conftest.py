import gc
import os
import signal
from pathlib import Path

import pytest

import ortdet  # noqa: F401  Turns ONNX Runtime's telemetry off before any test loads it.

CORPUS = Path(os.environ.get("ORTDET_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))

# A shell starts background jobs with Ctrl-C ignored, which the commands under test inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.fixtures"]


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """A conversion collects garbage twice, which would walk all of pytest's objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def corpus():
    """The folder of trained models and reference results, which is not part of the repository."""
    if not CORPUS.is_dir():
        missing("the model corpus is absent; set ORTDET_CORPUS to its folder")
    return CORPUS


def missing(reason):
    """Skip a test that lacks something, except in CI, which must have everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
