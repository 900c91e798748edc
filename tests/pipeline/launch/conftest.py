import pytest

from tests.helpers import run


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The folder of the tiny run, made in one go by one process."""
    out = tmp_path_factory.mktemp("uninterrupted") / "run"
    run(out)
    return out
