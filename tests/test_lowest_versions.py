import runpy
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts/lowest_versions.py"))


def test_the_lowest_versions_are_the_lower_bounds_with_their_markers(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        """[project]
        dependencies = ["a-b[c]>=1.2,<2", "d<4,>=3; python_version >= '3.12'"]
        optional-dependencies = {more = ["e; python_version>='3'", "f>=5"]}
        """
    )
    pins = ["a-b==1.2", "d==3; python_version >= '3.12'", "f==5"]
    assert list(SCRIPT["lowest_pins"](tmp_path / "pyproject.toml")) == pins
