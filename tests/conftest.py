import functools
import gc
import json
import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The folder of public collections and format samples that COCONDENSER_TEST_DATA names."""
    folder = os.environ.get("COCONDENSER_TEST_DATA")
    if not folder:
        pytest.skip("set COCONDENSER_TEST_DATA to run the tests on real collections")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def backbone_of(tmp_path_factory):
    """Builds each tiny random backbone once."""

    @functools.cache
    def build(family="bert", dropout=0.0, **overrides):
        from tiny import make_backbone

        return make_backbone(tmp_path_factory.mktemp(family), family, dropout, **overrides)

    return build


@pytest.fixture(scope="session")
def tiny_backbone(backbone_of):
    return backbone_of()


@pytest.fixture(scope="session")
def tiny_collection(tmp_path_factory):
    from tiny import write_collection

    return write_collection(tmp_path_factory.mktemp("collection"))


@pytest.fixture
def hub(tmp_path):
    from hub_client import running_hub

    with running_hub(tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def run(capsys):
    """Runs a command. Gives its JSON, or its last line if it should fail."""
    from cocondenser.cli import main

    def run_command(*words, status=0):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if status == 0 else printed.err.splitlines()[-1]

    return run_command


def pytest_configure(config):
    """Tokenised corpora and remote code go to a folder of the tests' own, not to the user's caches."""
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    os.environ["HF_ASSETS_CACHE"] = os.path.join(scratch.name, "assets")
    os.environ["HF_MODULES_CACHE"] = os.path.join(scratch.name, "modules")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads
    if config.option.keyword != "cuda":  # the other tests expect a CPU's results
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    gc.freeze()  # each `Trainer.train` collects garbage, and would walk through all of torch's objects every time
