import os
from pathlib import Path

import pytest

import llama_host


@pytest.fixture(scope="session", autouse=True)
def plugin():
    path = Path(os.environ["SPANSTEP_PLUGIN"])
    llama_host.load_plugin(path)
    return path


@pytest.fixture
def said():
    """Gives the plugin's log lines since the test began."""
    llama_host.LOG.clear()
    return lambda: [line for line in llama_host.LOG if line.startswith("spanstep:")]
