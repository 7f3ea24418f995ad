"""The processes that take part in a save or a read: this one alone, or all of them together."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from etils.epath import Path
from jax.sharding import Sharding

from jaxtrain._base import InputError, is_leader
from jaxtrain._parallel import from_all_hosts, host_count, on_leader
from jaxtrain._run import _storage
from jaxtrain._run._shards import splits

PROBE = ".jaxtrain-probe"


@dataclasses.dataclass(frozen=True)
class Team:
    """If it is of `all_hosts`, every process must make the same calls, in the same order."""

    all_hosts: bool = False

    @classmethod
    def holding(cls, shardings: Iterable[Sharding | None]) -> "Team":
        """Return the team that it takes to save or read arrays with these shardings."""
        return cls(host_count() > 1 and any(map(splits, shardings)))

    @property
    def includes_me(self) -> bool:
        return self.all_hosts or is_leader()

    def once(self, action: Callable[[], Any]) -> Any:
        """Call `action` in one process. All return its JSON data, or raise its error."""
        return on_leader(action) if self.all_hosts else action()

    def gather(self, value: Any) -> list[Any]:
        """Return each process's JSON data."""
        return from_all_hosts(value) if self.all_hosts else [value]

    def check_all_see(self, path: Path) -> None:
        """Raise if `path` is there for process 0 but not for another."""
        if self.all_hosts:
            seen = self.gather(_storage.exists(path))
            if seen[0] and not all(seen):
                raise _not_shared(path.parent, seen)

    def check_all_share(self, folder: Path) -> None:
        """Raise unless every process reads what process 0 writes in `folder`, which exists."""
        if not self.all_hosts:
            return

        def write() -> str:
            token = uuid.uuid4().hex
            _storage.write_file(folder / PROBE, token.encode())
            return token

        token, content = self.once(write), b""
        with contextlib.suppress(OSError):
            content = _storage.read_file(folder / PROBE)
        seen = self.gather(content == token.encode())
        if is_leader():
            with _storage.changing(folder):
                (folder / PROBE).unlink()
        if not all(seen):
            raise _not_shared(folder, seen)


ALONE = Team()


def _not_shared(folder: Path, seen: list[bool]) -> InputError:
    return InputError(
        f"Process {seen.index(False)} does not see what process 0 has in {folder}. Each process "
        "saves and reads its own shards, so give all of them one folder, on a shared disk or in a "
        "bucket."
    )
