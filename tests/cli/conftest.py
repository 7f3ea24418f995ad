import json
from typing import NamedTuple

import pytest

from jaxtrain._cli._main import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def jaxtrain(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        capsys.readouterr()
        return Outcome(run(line.split()), *capsys.readouterr())

    return call
