"""Reaching the pool's database, without ever showing its password."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import sqlalchemy as sql

from jaxtrain._base import LOG, InputError, StorageError, missing_extra, writing
from jaxtrain.experiments._contents import POOL_FILE
from jaxtrain.experiments._pool._disks import network_file_system

_SECONDS_TO_RETRY = 60.0
_CLOCKS = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
    "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)",
}

Result = TypeVar("Result")


class Database:
    """An SQLite file under `root`, or the database at `url`. It connects on first use."""

    def __init__(self, root: Path, url: Any = None) -> None:
        self._url = (
            sql.URL.create("sqlite", database=str(root / POOL_FILE)) if not url else _parse(url)
        )
        self.kind = self._url.get_backend_name()
        self._engine: tuple[int, sql.Engine] | None = None
        self._has_answered = False
        self._network = network_file_system(self.file) if self.file else None
        if self._network:
            LOG.warning(
                "The SQLite pool %s is on a network disk (%s), where workers on two machines can "
                "corrupt it. Keep them on one machine, or use PostgreSQL (--url, url=).",
                self.file,
                self._network,
            )

    @property
    def file(self) -> Path | None:
        return Path(self._url.database or "") if self.kind == "sqlite" else None

    @property
    def now(self) -> Any:
        """Seconds by the database's clock, since the workers' clocks may differ."""
        return sql.literal_column(_CLOCKS[self.kind], sql.Double)

    def __repr__(self) -> str:
        return str(self.file or self._url.set(query={}).render_as_string(hide_password=True))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_has_answered": False}

    def hide(self, text: str) -> str:
        """Take the password out of a message or a traceback."""
        in_query = self._url.normalized_query.get("password", ())
        for password in filter(None, (self._url.password, *in_query)):
            text = text.replace(password, "***").replace(quote(password, safe=""), "***")
        return text

    def run(self, action: Callable[[sql.Connection], Result]) -> Result:
        """Call `action` with a connection on which each statement commits by itself.

        So a worker that freezes holds no lock. While the database is busy or restarting, `action`
        is called again, and must allow for that.
        """
        deadline = time.monotonic() + _SECONDS_TO_RETRY
        while True:
            try:
                with self._connect() as connection:
                    self._has_answered = True
                    return action(connection)
            except sql.exc.DBAPIError as error:
                reason = self.hide(str(error.orig).strip())
                is_passing = "locked" in reason or (
                    self.kind != "sqlite"
                    and self._has_answered
                    and isinstance(error, sql.exc.OperationalError | sql.exc.InterfaceError)
                )
            # Raised out here, so that the driver's error does not come along as its context.
            if not is_passing or time.monotonic() > deadline:
                advice = "the file and its folder" if self.file else "the URL and the server"
                raise StorageError(f"The pool at {self} can't be used ({reason}). Check {advice}.")
            time.sleep(0.05 if self.file else 0.5)

    def choose_journal(self, connection: sql.Connection) -> None:
        """With SQLite's write-ahead log, readers never wait. But it needs shared memory."""
        if self.file is None:
            return
        # The mode is stored in the file, and can't be changed while others have that open.
        with contextlib.suppress(sql.exc.OperationalError):
            connection.exec_driver_sql(
                f"PRAGMA journal_mode={'DELETE' if self._network else 'WAL'}"
            )

    def close(self) -> None:
        if self._engine is not None:
            self._engine[1].dispose()

    def _connect(self) -> sql.Connection:
        if self._engine is None or self._engine[0] != os.getpid():
            self._engine = os.getpid(), self._make_engine()
        return self._engine[1].connect()

    def _make_engine(self) -> sql.Engine:
        # Without the last three, a connection whose server has vanished would wait for hours.
        limits = {"connect_timeout": 10, "keepalives_idle": 15, "keepalives_interval": 5}
        settings = limits | {"tcp_user_timeout": 30_000}
        if self.file is not None:
            settings = {"timeout": 10}
            with writing(self.file):
                self.file.parent.mkdir(parents=True, exist_ok=True)
        try:
            return sql.create_engine(self._url, isolation_level="AUTOCOMMIT", connect_args=settings)
        except ImportError:
            raise missing_extra("A PostgreSQL pool", "postgres") from None
        except sql.exc.ArgumentError:
            raise InputError(f"{self} names an unknown driver. Write postgresql://...") from None


def _parse(given: Any) -> sql.URL:
    try:
        url = sql.make_url(given)
    except (sql.exc.ArgumentError, ValueError):
        url = None
    # Nothing of a malformed URL is shown, since any part of it may be the password.
    if url is None or (url.host and str(given).partition("?")[0].count("@") > 1):
        raise InputError(
            "The pool's URL must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE or "
            "sqlite:///FILE. Write an @ in the password as %40."
        )
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in _CLOCKS:
        raise InputError(f"A pool needs SQLite or PostgreSQL; got {url.get_backend_name()}.")
    if url.get_backend_name() != "sqlite":
        return url
    if url.database in (None, "", ":memory:"):
        raise InputError("Workers can't share an SQLite pool in memory. Write sqlite:///FILE.")
    return url.set(database=str(Path(url.database or "").expanduser().absolute()))
