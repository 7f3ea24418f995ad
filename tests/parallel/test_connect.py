"""What `jt.connect_hosts` asks of JAX. Stand-ins play JAX's service and the machine's network."""

import re
import socket
import sys
from pathlib import Path

import click
import jax
import pytest
from regression import fit, linear

import jaxtrain as jt
from jaxtrain import _parallel
from jaxtrain._cli._flags import training_flags
from jaxtrain._parallel import _connect, _service

NAMES = {"127.0.0.1": "127.0.0.1", "own": "10.0.0.5", "debian": "127.0.1.1", "service": "10.9.9.9"}


class Asked(Exception):
    pass


class FakeSocket:
    def __init__(self, family):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def bind(self, address):
        if address[0] == NAMES["service"]:
            raise OSError("Cannot assign requested address")


@pytest.fixture
def asked(monkeypatch):
    """Calls a function, and returns the keywords that reach `jax.distributed.initialize`."""

    def initialize(*_, **keywords):
        raise Asked(keywords)

    def resolve(host, port, **_):
        if host not in NAMES:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (NAMES[host], port))]

    def call(function, *arguments, **keywords):
        with pytest.raises(Asked) as raised:
            function(*arguments, **keywords)
        return raised.value.args[0]

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(_service, "has_jax_started", lambda: False)
    monkeypatch.setattr(_connect.socket, "getaddrinfo", resolve)
    monkeypatch.setattr(_connect.socket, "socket", FakeSocket)
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    return call


@pytest.mark.parametrize(
    ("host", "is_own"),
    [("127.0.0.1", True), ("own", True), ("debian", False), ("service", False), ("unknown", False)],
)
def test_the_coordinator_listens_on_its_name_only_if_others_can_reach_it_there(
    asked, caplog, host, is_own
):
    bound = asked(jt.connect_hosts, f"{host}:8476", 2, 0)["coordinator_bind_address"]
    assert bound == (f"{host}:8476" if is_own else None)
    assert ("listens on all" in caplog.text) != is_own


def test_a_chosen_bind_address_is_used_and_only_the_coordinator_warns(asked, caplog, monkeypatch):
    keywords = asked(jt.connect_hosts, "service:1", 2, 0, coordinator_bind_address="own:2")
    assert keywords["coordinator_bind_address"] == "own:2"
    asked(jt.connect_hosts, "service:1", 2, 1)
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "own:2")
    assert asked(jt.connect_hosts, "own:1", 2, 0)["coordinator_bind_address"] is None
    assert not caplog.text


def test_a_process_can_ask_for_several_gpus(asked, tmp_path):
    assert asked(jt.connect_hosts, detect=True)["local_device_ids"] is None
    assert asked(jt.connect_hosts, detect=True, local_device_ids=0)["local_device_ids"] == [0]
    keywords = asked(jt.connect_hosts, detect=True, local_device_ids=range(4))
    assert keywords["local_device_ids"] == [0, 1, 2, 3]
    command = click.command("train")(training_flags(lambda **_: None))
    (tmp_path / "train.yaml").write_text("local_device_ids: [2, 3]")
    for flag in (["--local-device-ids", "2,3"], ["--config", str(tmp_path / "train.yaml")]):
        keywords = asked(command.main, ["--distributed", *flag], standalone_mode=False)
        assert keywords["local_device_ids"] == [2, 3]


@pytest.mark.parametrize("ids", [[], [0, 0], [-1], "0,1", 1.5])
def test_wrong_device_ids_are_refused(asked, ids):
    with pytest.raises(ValueError, match="local_device_ids must"):
        jt.connect_hosts(detect=True, local_device_ids=ids)


def test_one_host_needs_nothing_private_of_jax(tmp_path, monkeypatch):
    sources = {x: x.read_text() for x in Path(jt.__file__).parent.rglob("*.py")}
    private = re.compile(r"(from|import) jax\._src|jax\._src\.\w|from jax import .*\b_src")
    assert [x.name for x, text in sources.items() if private.search(text)] == ["_service.py"]
    assert not re.search(r"^(from|import) .*_service", "\n".join(sources.values()), re.MULTILINE)
    monkeypatch.delattr(_parallel, "_service")
    monkeypatch.setitem(sys.modules, _service.__name__, None)  # Importing it now fails.
    assert len(fit(linear(), workdir=tmp_path).history) == 2
