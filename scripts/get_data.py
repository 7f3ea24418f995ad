#!/usr/bin/env python3
"""Download the benchmark data from its pinned public sources, and verify it.

`data_sources.toml` lists the sets, with their licences and credits. An interrupted download goes on
where it stopped. `series/suite` and `series/orange_juice` are rebuilt from their sources by
`suite.py`, which needs pandas, pyarrow and for R files rdata. The other sets need only Python.
"""

import argparse
import contextlib
import hashlib
import http.client
import itertools
import os
import re
import shutil
import sys
import time
import tomllib
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from suite import Part

SOURCES = Path(__file__).with_name("data_sources.toml")
HOST = "https://raw.githubusercontent.com"
PARTS = ("train", "val", "test")
SUITE = "series/suite"
_TRIES, _AT_ONCE = 4, 8
_MARK = ".made-by-get-data"  # It is in each working folder, and no other folder is ever removed.

DataSet = dict[str, Any]


class DataError(Exception):
    """A set could not be fetched, or is not the one that was pinned."""


def expand(pattern: str) -> Iterator[str]:
    """Expand braces as a shell does: `{a,b}`, and ranges such as `{008..011}` among the items.

    A range with `..x`, such as `{08..x1f}`, counts in hexadecimal.
    """
    if not (found := re.search(r"\{([^{}]*)\}", pattern)):
        yield pattern
        return
    for item in found[1].split(","):
        first, dots, last = item.partition("..")
        base, style = (16, "x") if last.startswith("x") else (10, "d")
        numbers = range(int(first, base), int(last.lstrip("x"), base) + 1) if dots else ()
        for text in [f"{number:0{len(first)}{style}}" for number in numbers] or [item]:
            yield from expand(pattern[: found.start()] + text + pattern[found.end() :])


def addresses(data_set: DataSet) -> dict[str, str]:
    """Map each file's path in the set to its path on the host."""
    return {
        group.get("to", "") + name: f"{data_set['repo']}/{group['commit']}/{group['from']}{name}"
        for group in data_set["files"]
        for pattern in group["names"]
        for name in expand(pattern)
    }


def splits(data_set: DataSet) -> dict[str, bytes]:
    """Return the lists of lines or pages, by the set's rule: held-out pages, or blocks."""
    if "split" not in data_set:
        return {}
    rule, parts = data_set["split"], {part: [] for part in PARTS}
    suffix = rule.get("suffix", ".png")
    listed = sorted(name for name in addresses(data_set) if name.endswith(suffix))
    for _, group in itertools.groupby(listed, lambda name: name.rpartition("/")[0]):
        names = list(group)
        for place, name in enumerate(names):
            if "percent" in rule:
                part = PARTS[sum(place >= len(names) * end // 100 for end in rule["percent"])]
            else:
                page = re.sub(r"_\d+$", "", Path(name).name.removesuffix(suffix))
                part = next((x for x in PARTS if page in rule.get(x, ())), "train")
            parts[part].append(f"{name}\n")
    return {f"{part}.txt": "".join(names).encode() for part, names in parts.items()}


def digest(data_set: DataSet, folder: Path) -> str | None:
    """Return the SHA-256 of what `sha256sum` prints for the sorted files, if all are there."""
    names = sorted([*addresses(data_set), *splits(data_set)])
    if not all((folder / name).is_file() for name in names):
        return None
    sums = (f"{hashlib.sha256((folder / x).read_bytes()).hexdigest()}  {x}\n" for x in names)
    return hashlib.sha256("".join(sums).encode()).hexdigest()


def download(url: str, file: Path) -> None:
    for attempt in range(1, _TRIES + 1):
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
            break
        except (OSError, http.client.HTTPException) as error:
            if attempt == _TRIES or getattr(error, "code", None) == 404:
                mend = "Run this again to go on, or name a mirror with --host."
                raise DataError(f"{url}: {error}. {mend}") from error
            time.sleep(attempt**2 / 2)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{file.name}.partial")
    partial.write_bytes(content)
    partial.replace(file)


def download_missing(files: Mapping[str, str], folder: Path, host: str) -> None:
    """Download those of `files` that `folder` lacks. They map a path there to one on the host."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        jobs = [
            pool.submit(download, f"{host}/{urllib.parse.quote(address)}", folder / name)
            for name, address in files.items()
            if not (folder / name).exists()
        ]
        for job in jobs:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)


def claim(folder: Path) -> None:
    """Make a working folder, or take up one that this script left. Refuse any other."""
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARK).exists():
        raise DataError(f"{folder} is in the way, and this script did not make it. Move it away.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()


def fetch(data_set: DataSet, folder: Path, host: str) -> None:
    """Fill `folder`, which appears only once it is whole and verified."""
    staging = folder.with_name(f"{folder.name}.partial")
    claim(staging)
    download_missing(addresses(data_set), staging, host)
    for name, content in splits(data_set).items():
        (staging / name).write_bytes(content)
    if digest(data_set, staging) != data_set["sha256"]:
        shutil.rmtree(staging)
        raise DataError(f"What {host} sent has the wrong checksum. Try again, or another --host.")
    staging.rename(folder)
    (folder / _MARK).unlink()


def rebuild(part: "Part", target: Path, host: str) -> None:
    """Make a part of the suite, which appears only once it is whole and verified."""
    # The work is done beside the suite, where nothing can take it for a task.
    staging = target.parent.with_suffix(".partial") / target.name
    downloads, built = staging / "downloads", staging / target.name
    claim(staging)
    download_missing({address: address for address in part.addresses()}, downloads, host)
    try:
        part.build(downloads, built)
        if not part.matches(built):
            raise DataError("the rebuilt content has the wrong checksum")
    except (ImportError, OSError):
        raise
    except Exception as error:  # Each parser has errors of its own for a file that it can't read.
        rejected = staging.with_name(f"{staging.name}.rejected")
        claim(rejected)
        shutil.rmtree(rejected)
        staging.rename(rejected)
        raise DataError(
            f"What {host} sent is not what was pinned ({str(error).strip()}). "
            f"It is kept in {rejected}. Try again, or another --host."
        ) from error
    target.parent.mkdir(exist_ok=True)
    built.rename(target)
    shutil.rmtree(staging)
    with contextlib.suppress(OSError):  # It stays while it has the files of a part that failed.
        staging.parent.rmdir()


def get_set(data_set: DataSet, name: str, *, root: Path, host: str) -> None:
    """Download a set, or verify it if it is there."""
    folder = root / name
    if not os.path.lexists(folder):
        print(f"Downloading {name}. {data_set['terms']}", file=sys.stderr)
        fetch(data_set, folder, host)
    elif digest(data_set, folder) != data_set["sha256"]:
        raise DataError(f"{folder} has missing or changed files. Move it away, and rerun.")


def get_part(facts: DataSet, name: str, *, root: Path, host: str) -> None:
    """Rebuild a part of the suite, or verify it if it is there."""
    import suite

    target = root / name
    part = suite.part(facts, target.name)
    if not os.path.lexists(target):
        print(f"Rebuilding {name}. {part.terms()}", file=sys.stderr)
        rebuild(part, target, host)
        return
    with contextlib.suppress(FileNotFoundError, ValueError):
        if part.matches(target):
            return
    raise DataError(f"{target} is incomplete or changed. Move it away, and rerun.")


def choices(known: Mapping[str, DataSet]) -> dict[str, list[str]]:
    """Map each name that can be asked for to what it brings. A task brings `published.csv`."""
    brings = {name: [name] for name in known}
    for name, data_set in known.items():
        if "tables" in data_set:
            brings[name] = [f"{name}/{table}" for table in data_set["tables"]]
    if SUITE in known:
        tasks = [f"{SUITE}/{task}" for task in known[SUITE]["tasks"]]
        published = f"{SUITE}/published.csv"
        brings[SUITE] = [*tasks, published]
        brings |= {task: [task, published] for task in tasks}
    return brings


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the data goes")
    parser.add_argument("sets", nargs="*", help="such as series/suite/ett_h; by default all")
    parser.add_argument("--check", action="store_true", help="only verify what is there")
    parser.add_argument("--host", default=HOST, help="a mirror that serves REPO/COMMIT/PATH")
    parser.add_argument("--sources", type=Path, default=SOURCES, help="another list of sets")
    flags = parser.parse_intermixed_args(arguments)
    known, status = tomllib.loads(flags.sources.read_text(encoding="utf-8")), 0
    brings, root, host = choices(known), flags.folder, flags.host.rstrip("/")
    if unknown := [name for name in flags.sets if name not in brings]:
        parser.error(f"there is no set {unknown[0]!r}. Choose from {', '.join(brings)}.")
    wanted = [name for choice in flags.sets or known for name in brings[choice]]
    for name in dict.fromkeys(wanted):
        try:
            if flags.check and not (root / name).exists():
                raise DataError(f"{root / name} is missing. Leave out --check to download it.")
            if name in known:
                get_set(known[name], name, root=root, host=host)
            else:
                get_part(known[name.rpartition("/")[0]], name, root=root, host=host)
            print(f"{name}: verified")
        except ModuleNotFoundError as error:
            print(f"{name}: Run `pip install {error.name}`, then this again.", file=sys.stderr)
            status = 1
        except (DataError, OSError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
