"""The pool's table. Every change of a task's state is a single statement, and so is atomic.

    waiting ──► running ──► done, or for a delayed task: part_done ──► running ──► done

A running task has a token, which only its worker knows, and a time when its lease runs out. If it
raises or that time passes, it returns to its `phase`, or after its last attempt is `failed`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from jaxtrain._base import InputError
from jaxtrain._version import __version__
from jaxtrain.experiments._pool._database import Database
from jaxtrain.experiments._pool._states import LOCAL, PHASES, STATES

FORMAT = 1
_IDS_AT_ONCE = 500

_SCHEMA = sql.MetaData()
_FORMAT = sql.Table("jaxtrain_format", _SCHEMA, sql.Column("format", sql.Integer, primary_key=True))
_TASKS = sql.Table(
    "jaxtrain_tasks",
    _SCHEMA,
    sql.Column("serial", sql.Integer, primary_key=True),
    sql.Column("id", sql.Text, nullable=False, unique=True),
    sql.Column("pool", sql.Text, nullable=False),
    sql.Column("experiment", sql.Text, nullable=False),
    sql.Column("task", sql.Text, nullable=False),
    sql.Column("priority", sql.Integer, nullable=False),
    sql.Column("delayed", sql.Boolean, nullable=False),
    sql.Column("train_call", sql.Text, nullable=False),
    sql.Column("end_call", sql.Text, nullable=False),
    sql.Column("max_attempts", sql.Integer, nullable=False),
    sql.Column("state", sql.Text, nullable=False, default="waiting"),
    sql.Column("phase", sql.Text, nullable=False, default="waiting"),
    sql.Column("attempts", sql.Integer, nullable=False, default=0),
    sql.Column("token", sql.Text, index=True),
    sql.Column("worker", sql.Text),
    sql.Column("expires", sql.Double),
    sql.Column("error", sql.Text),
)
_T = _TASKS.c
sql.Index("jaxtrain_next", _T.pool, _T.state, _T.priority.desc(), _T.serial)

Row = Any


class Pool:
    """The tasks that share one name in a database."""

    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name, self._is_ready = database, name, False

    def add(self, rows: Sequence[dict[str, Any]]) -> int:
        """Store the tasks that are new, and return how many those are."""
        insert = (sqlite if self.database.kind == "sqlite" else postgresql).insert(_TASKS)
        statement = insert.on_conflict_do_nothing().execution_options(preserve_rowcount=True)
        named = [row | {"pool": self.name} for row in rows]
        return sum(self._execute(statement.values(part)) for part in _parts(named, 50))

    def change(self, ids: Sequence[str], states: Sequence[str], **values: Any) -> int:
        """Set columns of those of these tasks that are in one of `states`."""
        chosen = self._update(_T.state.in_(states)).values(values)
        return sum(self._execute(chosen.where(_T.id.in_(part))) for part in _parts(ids))

    def rows(self, ids: Sequence[str] | None = None, states: Sequence[str] = STATES) -> list[Row]:
        """Return these tasks, or all, without their text, in the order in which they are due."""
        columns = _T.id, _T.experiment, _T.state, _T.phase, _T.priority, _T.serial, _T.error
        calls = _T.delayed, _T.train_call, _T.end_call
        query = sql.select(*columns, *calls).where(_T.pool == self.name, _T.state.in_(states))
        queries = [query] if ids is None else [query.where(_T.id.in_(x)) for x in _parts(ids)]
        found = [row for each in queries for row in self._fetch(each)]
        return sorted(found, key=lambda row: (-row.priority, row.serial))

    def naming_jaxtrain(self, experiment: str) -> list[Row]:
        """Return the id and text of the tasks that name a class by a module of jaxtrain."""
        chosen = _T.pool == self.name, _T.experiment == experiment, _T.task.contains('"jaxtrain.')
        return self._fetch(sql.select(_T.id, _T.task).where(*chosen))

    def counts(self) -> dict[str, int]:
        query = sql.select(_T.state, sql.func.count()).where(_T.pool == self.name)
        return dict.fromkeys(STATES, 0) | dict(self._fetch(query.group_by(_T.state)))

    def claim(
        self,
        token: str,
        worker: str,
        seconds: float,
        *,
        id: str | None = None,
        phases: Sequence[str] = PHASES,
        local: Sequence[str] = (),
        but: Sequence[str] = (),
    ) -> Row | None:
        """Take the task that is due, or the one with `id`, for `seconds`.

        `local` lists the phases for which the worker has a function of its own. It can't run
        the tasks in `but`.
        """
        mine, due = _T.token == token, _TASKS.alias("due")
        calls = {"waiting": due.c.train_call, "part_done": due.c.end_call}
        able = [
            (due.c.state == phase) & (sql.true() if phase in local else calls[phase] != LOCAL)
            for phase in phases
        ]
        first = sql.select(due.c.serial).where(due.c.pool == self.name, sql.or_(*able))
        first = first if id is None else first.where(due.c.id == id)
        first = first.where(due.c.id.not_in(but)) if but else first
        first = first.order_by(due.c.priority.desc(), due.c.serial).limit(1)
        taking = self._update(
            _T.serial == first.with_for_update(skip_locked=True).scalar_subquery(),
            _T.state.in_(phases),
        ).values(state="running", phase=_T.state, attempts=_T.attempts + 1, token=token)
        taking = taking.values(worker=worker, expires=self.database.now + seconds)
        # If the answer is lost and this is sent again, it takes no second task.
        self._execute(taking.where(~sql.exists().where(_TASKS.alias().c.token == token)))
        return next(iter(self._fetch(sql.select(_TASKS).where(mine))), None)

    def renew(self, token: str, seconds: float) -> bool:
        """Extend a lease, and say whether it was still held."""
        return self._if_held(token, expires=self.database.now + seconds)

    def release(self, token: str, state: str, **values: Any) -> bool:
        """End a lease, and say whether it was still held. If not, nothing changes."""
        return self._if_held(token, state=state, token=None, **values)

    def reap(self, dead: str | None = None) -> list[Row]:
        """Take back the tasks whose lease has run out, or whose worker is known to be `dead`.

        Returns those that have now failed.
        """
        over = _T.expires < self.database.now if dead is None else _T.token.startswith(dead)
        query = sql.select(_TASKS).where(_T.pool == self.name, _T.state == "running", over)
        failed = []
        for row in self._fetch(query):
            state = "failed" if row.attempts >= row.max_attempts else row.phase
            error = (
                f"The worker {row.worker} died, or lost its lease, in attempt {row.attempts} of "
                f"{row.max_attempts}. The task may have crashed it, or used up its memory."
            )
            taking = self._update(_T.token == row.token, over)
            if self._execute(taking.values(state=state, token=None, error=error)):
                failed += self.rows([row.id], ["failed"])
        return failed

    def retry(self, ids: Sequence[str]) -> int:
        return self.change(ids, ["failed"], state=_T.phase, attempts=0, error=None)

    def _if_held(self, held: str, /, **values: Any) -> bool:
        return bool(self._execute(self._update(_T.token == held).values(values)))

    def _update(self, *conditions: Any) -> sql.Update:
        return sql.update(_TASKS).where(_T.pool == self.name, *conditions)

    def _execute(self, statement: Any) -> int:
        self._set_up()
        return self.database.run(lambda connection: connection.execute(statement).rowcount)

    def _fetch(self, query: Any) -> list[Row]:
        self._set_up()
        return self.database.run(lambda connection: list(connection.execute(query)))

    def _set_up(self) -> None:
        if self._is_ready:
            return
        self.database.run(self.database.choose_journal)
        if (found := self.database.run(_create_tables)) > FORMAT:
            raise InputError(
                f"{self.database} has pool format {found}, but this jaxtrain ({__version__}) "
                f"reads up to format {FORMAT}. Upgrade jaxtrain."
            )
        self._is_ready = True


def _create_tables(connection: sql.Connection) -> int:
    """Make whatever is missing, which others may be doing too, and return the format."""
    newest = sql.select(sql.func.max(_FORMAT.c.format))
    if sql.inspect(connection).has_table(_FORMAT.name) and (found := connection.scalar(newest)):
        return found
    with _alone(connection):
        for table in _SCHEMA.sorted_tables:
            connection.execute(sql.schema.CreateTable(table, if_not_exists=True))
            for index in table.indexes:
                connection.execute(sql.schema.CreateIndex(index, if_not_exists=True))
        with contextlib.suppress(sql.exc.IntegrityError):
            connection.execute(sql.insert(_FORMAT).values(format=FORMAT))
    return FORMAT


@contextlib.contextmanager
def _alone(connection: sql.Connection) -> Iterator[None]:
    if connection.dialect.name == "sqlite":
        yield
        return
    # PostgreSQL's IF NOT EXISTS can still collide with another session's.
    connection.exec_driver_sql("SELECT pg_advisory_lock(hashtext('jaxtrain'))")
    try:
        yield
    finally:
        connection.exec_driver_sql("SELECT pg_advisory_unlock(hashtext('jaxtrain'))")


def _parts(items: Sequence[Any], size: int = _IDS_AT_ONCE) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
