import os
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sql


@pytest.fixture(autouse=True)
def children_find_the_toys(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    """None for SQLite, or else an empty schema of the test server."""
    if request.param == "sqlite":
        yield None
        return
    if not os.environ.get("JAXTRAIN_TEST_POSTGRES"):
        pytest.skip("JAXTRAIN_TEST_POSTGRES names no server. Run through scripts/postgres.sh.")
    server, schema = sql.make_url(os.environ["JAXTRAIN_TEST_POSTGRES"]), f"t{uuid.uuid4().hex}"
    engine = sql.create_engine(server.set(drivername="postgresql+psycopg"), poolclass=sql.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
    yield server.update_query_dict({"options": f"-csearch_path={schema}"}).render_as_string(False)
    with engine.begin() as connection:
        connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")
