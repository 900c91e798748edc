import gc
import os
import sys
from collections import defaultdict
from importlib import import_module
from statistics import fmean

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OMP_NUM_THREADS="1",
)

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Containers often turn bytecode caches off. Each worker and each new process would then compile the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the libraries, whose objects the garbage collector would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        if "torch" in sys.modules:  # the tests of prep do without it
            import_module("tests.shortcuts").take_shortcuts()
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests for xdist's workers. Slow groups come first, so that the workers end together on quick ones.

    A file is a group, but all tests on the pair of processes are one, so that the pair is started once.
    """
    groups = defaultdict(list)
    for item in items:
        name = "pair" if "pair" in item.fixturenames else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(name))
        groups[name].append(item)

    def slowness(group):
        slow = [item.get_closest_marker("slow") is not None for item in group]
        return fmean(slow) * sum(slow)

    items[:] = [item for group in sorted(groups.values(), key=slowness, reverse=True) for item in group]


@pytest.fixture(scope="session")
def forks():
    """A folder with a `python` and a `pretrain` that are forks, and so need not import torch."""
    from tests.pipeline.launch.fork_server import forked_programs

    with forked_programs() as folder:
        yield folder


@pytest.fixture
def forked_python(forks, monkeypatch):
    """What this test starts with `sys.executable`, such as the workers of train.processes, is a fork."""
    monkeypatch.setattr(sys, "executable", str(forks / "python"))
