"""Downloading a model from a stand-in for the Hugging Face Hub."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from pretrained import write_model
from series import weekly_sales

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.main if revision == "main" else revision
        file = self.server.folder / commit / name
        found = repository == "/amazon/chronos-2" and file.is_file()
        content = file.read_bytes() if found else b""
        self.send_response(200 if found else 404)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        for key, value in (headers if found else {"X-Error-Code": "RepoNotFound"}).items():
            self.send_header(key, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    write_model(tmp_path / FIRST), write_model(tmp_path / SECOND, seed=1)
    weekly_sales().to_csv(tmp_path / "sales.csv", index=False)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.main, server.asked = tmp_path, FIRST, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def jaxtrain(hub, words, cache="cache"):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    environment |= {"HF_HOME": str(hub.folder / cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-m", "jaxtrain", "forecast", *words.split()]
    return subprocess.run(command, cwd=hub.folder, env=environment, capture_output=True, text=True)


TRAIN = "train sales.csv --horizon 3 --model chronos-2 --out run"


def test_it_downloads_once_and_a_run_keeps_its_commit_when_the_branch_moves(hub):
    trained = jaxtrain(hub, TRAIN)
    assert "Downloading amazon/chronos-2 (0 MB)" in trained.stderr
    recipe = json.loads((hub.folder / "run/run.json").read_text())["config"]["task"]["recipe"]
    assert recipe["model_options"]["revision"] == FIRST
    hub.asked.clear()
    here = jaxtrain(hub, "predict run sales.csv")
    assert (here.returncode, here.stderr, hub.asked) == (0, "", [])
    hub.main = SECOND
    assert jaxtrain(hub, "predict run sales.csv", cache="elsewhere").stdout == here.stdout


def test_without_a_network_one_line_says_how_to_get_it(hub):
    hub.shutdown()
    hub.server_close()
    failed = jaxtrain(hub, f"{TRAIN} --no-progress")
    (line,) = failed.stderr.splitlines()
    assert failed.returncode and "hf download amazon/chronos-2" in line
    assert str(hub.folder / "cache/hub") in line
    assert not (hub.folder / "run").exists()


def test_an_adapter_on_the_hub_is_not_taken_for_the_model_beside_it(hub):
    (hub.folder / FIRST / "adapter_config.json").write_text("{}")
    assert "holds a PEFT adapter" in jaxtrain(hub, TRAIN).stderr


def test_a_mistyped_repository_is_named(hub):
    failed = jaxtrain(hub, f"{TRAIN} --model-option repository=amazon/chronos2")
    assert failed.returncode == 2 and "'amazon/chronos2' is no folder" in failed.stderr
