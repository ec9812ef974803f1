import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def collections():
    """The directory of public collections, from LCERANK_DATA."""
    directory = os.environ.get("LCERANK_DATA")
    if not directory:
        pytest.skip("LCERANK_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LCERANK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def page():
    """A Playwright page in the Chromium on PATH."""
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


def pytest_addoption(parser):
    parser.addoption("--no-download", action="store_true", help="give random models a synthetic tokenizer")


def pytest_configure(config):
    if not shutil.which("nvidia-smi"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
    if config.getoption("--no-download"):
        os.environ["HF_HUB_OFFLINE"] = "1"
        import models

        models.load_tokenizer = models.create_synthetic_tokenizer


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device is available")
