#!/usr/bin/env python3
"""Download the benchmark data from its pinned public sources, and verify it.

`data_sources.toml` lists the sets, with their licences and credits. An interrupted download goes on
where it stopped. This needs no package beyond Python's own.
"""

import argparse
import hashlib
import http.client
import itertools
import re
import shutil
import sys
import time
import tomllib
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).with_name("data_sources.toml")
HOST = "https://raw.githubusercontent.com"
PARTS = ("train", "val", "test")
_TRIES, _AT_ONCE = 4, 8

DataSet = dict[str, Any]


class DataError(Exception):
    """A set could not be fetched, or is not the one that was pinned."""


def expand(pattern: str) -> Iterator[str]:
    """Expand braces as a shell does: `{a,b}`, and ranges such as `{008..011}` among the items."""
    if not (found := re.search(r"\{([^{}]*)\}", pattern)):
        yield pattern
        return
    for item in found[1].split(","):
        first, dots, last = item.partition("..")
        numbers = range(int(first), int(last) + 1) if dots else ()
        for text in [str(number).zfill(len(first)) for number in numbers] or [item]:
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
    """Return the lists of line images, by the set's rule: held-out pages, or blocks of a folder."""
    if "split" not in data_set:
        return {}
    rule, parts = data_set["split"], {part: [] for part in PARTS}
    images = sorted(name for name in addresses(data_set) if name.endswith(".png"))
    for _, group in itertools.groupby(images, lambda name: name.rpartition("/")[0]):
        names = list(group)
        for place, name in enumerate(names):
            if "percent" in rule:
                part = PARTS[sum(place >= len(names) * end // 100 for end in rule["percent"])]
            else:
                page = Path(name).stem.rpartition("_")[0]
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


def fetch(data_set: DataSet, folder: Path, host: str) -> None:
    """Fill `folder`, which appears only once it is whole and verified."""
    staging = folder.with_name(f"{folder.name}.partial")
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        jobs = [
            pool.submit(download, f"{host}/{urllib.parse.quote(address)}", staging / name)
            for name, address in addresses(data_set).items()
            if not (staging / name).exists()
        ]
        for job in jobs:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
    for name, content in splits(data_set).items():
        (staging / name).write_bytes(content)
    if digest(data_set, staging) != data_set["sha256"]:
        shutil.rmtree(staging)
        raise DataError(f"What {host} sent has the wrong checksum. Try again, or another --host.")
    staging.rename(folder)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the data goes")
    parser.add_argument("sets", nargs="*", help="such as series/m4_hourly; by default all")
    parser.add_argument("--check", action="store_true", help="only verify what is there")
    parser.add_argument("--host", default=HOST, help="a mirror that serves REPO/COMMIT/PATH")
    parser.add_argument("--sources", type=Path, default=SOURCES, help="another list of sets")
    flags = parser.parse_intermixed_args(arguments)
    known, status = tomllib.loads(flags.sources.read_text(encoding="utf-8")), 0
    if unknown := [name for name in flags.sets if name not in known]:
        parser.error(f"there is no set {unknown[0]!r}. Choose from {', '.join(known)}.")
    for name in flags.sets or known:
        data_set, folder = known[name], flags.folder / name
        try:
            if not folder.exists():
                if flags.check:
                    raise DataError(f"{folder} is missing. Leave out --check to download it.")
                print(f"Downloading {name}. {data_set['terms']}", file=sys.stderr)
                fetch(data_set, folder, flags.host.rstrip("/"))
            elif digest(data_set, folder) != data_set["sha256"]:
                raise DataError(f"{folder} has missing or changed files. Move it away, and rerun.")
            print(f"{name}: verified")
        except (DataError, OSError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
