import pytest
from laws.commands import make_workspace


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    """A user's folder, with data and trained runs. Copy it before running a command there."""
    return make_workspace(tmp_path_factory.mktemp("workspace"))
