"""No command touches a file that isn't its own."""

import re
import shutil
from pathlib import Path

import click
import pytest
from laws.commands import COMMANDS, jaxtrain, succeed

from jaxtrain._cli._main import root

USERS = b"A user wrote this.\n"
# Paths with a digest or a checkpoint's number, and those that SQLite reserves beside a database.
RESERVED = re.compile(r"[0-9a-f]{12}|tfevents|checkpoints/|sqlite-(shm|wal)")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def command_names(command=root, name=""):
    if not isinstance(command, click.Group):
        return [name.strip()]
    inner = ((command.get_command(None, x), f"{name} {x}") for x in command.list_commands(None))
    return [found for pair in inner for found in command_names(*pair)]


def test_every_command_is_registered():
    lines = [command.line for command in COMMANDS]
    missing = [x for x in command_names() if not any(line.startswith(f"{x} ") for line in lines)]
    assert missing == ["demo"]  # It takes a minute, and tests/cli has its own test of this.


@pytest.mark.parametrize("command", COMMANDS, ids=lambda x: " ".join(x.line.split()[:2]))
def test_a_command_touches_only_its_own_files(command, workspace, tmp_path):
    def is_output(name):
        return name in command.files or Path(name).parts[0] == command.folder

    before, folder = contents(workspace), shutil.copytree(workspace, tmp_path / "first")
    succeed(command.line, folder)
    after = contents(folder)
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert [name for name in changed if not is_output(name)] == []
    assert set(command.files) <= changed

    # Now the user has a file under each name that the command chose, or just beside those.
    chosen = [x for x in sorted(after.keys() - before.keys()) if x not in command.files]
    layouts = [[name] for name in chosen if not RESERVED.search(name)]
    if chosen:
        neighbours = {(Path(name).parent / "notes.txt").as_posix() for name in chosen}
        layouts.append([name for name in neighbours if not RESERVED.search(name)])
    for number, names in enumerate(layouts):
        folder = shutil.copytree(workspace, tmp_path / str(number))
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(USERS)
        outcome = jaxtrain(command.line, folder)
        assert outcome.status in (0, 2), outcome.err
        found = contents(folder)
        assert [name for name in names if found.get(name) != USERS] == []
