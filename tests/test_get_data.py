import functools
import hashlib
import http.server
import runpy
import threading
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts/get_data.py"))
NAMES = [f"book/{number:02}.png" for number in range(10)]
LISTS = {"train.txt": NAMES[:8], "val.txt": NAMES[8:9], "test.txt": NAMES[9:]}
FILES = {x: f"pixels of {x}" for x in NAMES} | {x: "\n".join([*y, ""]) for x, y in LISTS.items()}


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def source(tmp_path):
    """The folder that the server has the set's files in."""
    folder = tmp_path / "server/owner/repo/abc/données à lire"
    (folder / "book").mkdir(parents=True)
    for name in NAMES:
        (folder / name).write_text(FILES[name])
    return folder


@pytest.fixture
def get_data(tmp_path, source, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    sums = "".join(f"{sha256(FILES[name])}  {name}\n" for name in sorted(FILES))
    (tmp_path / "sources.toml").write_text(
        f"""["ocr/set"]
        repo = "owner/repo"
        terms = "Free."
        sha256 = "{sha256(sums)}"
        split.percent = [80, 90]
        files = [{{commit = "abc", from = "données à lire/", names = ["book/{{00..08,09}}.png"]}}]
        """,
        encoding="utf-8",
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "server")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        host, sources = f"http://127.0.0.1:{server.server_port}", tmp_path / "sources.toml"
        flags = [str(tmp_path / "data"), "--host", host, "--sources", str(sources)]
        yield lambda *more: SCRIPT["main"]([*flags, *more])
        server.shutdown()


def contents(folder):
    return {x.relative_to(folder).as_posix(): x.read_text() for x in folder.rglob("*.*")}


def test_a_set_is_downloaded_split_and_verified(get_data, tmp_path):
    assert [get_data("--check"), get_data("ocr/set"), get_data("--check")] == [1, 0, 0]
    assert contents(tmp_path / "data/ocr/set") == FILES


def test_a_failed_download_is_named_and_goes_on_where_it_stopped(
    get_data, source, tmp_path, capsys
):
    (source / NAMES[-1]).unlink()
    assert get_data() == 1 and not (tmp_path / "data/ocr/set").exists()
    assert "book/09.png: HTTP Error 404" in capsys.readouterr().err
    (source / NAMES[0]).unlink()
    (source / NAMES[-1]).write_text(FILES[NAMES[-1]])
    assert get_data() == 0


def test_wrong_bytes_are_refused_and_a_changed_folder_is_left_alone(get_data, source, tmp_path):
    (source / NAMES[3]).write_text("other pixels")
    assert get_data() == 1 and contents(tmp_path / "data") == {}
    (source / NAMES[3]).write_text(FILES[NAMES[3]])
    assert get_data() == 0
    (own := tmp_path / "data/ocr/set/val.txt").write_text("my own list")
    assert get_data() == 1 and own.read_text() == "my own list"


def test_the_pinned_checksums_and_split_rules_describe_the_benchmark_data(real_data):
    assert SCRIPT["main"]([str(real_data), "--check"]) == 0
