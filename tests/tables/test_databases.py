"""A site's own query, on DuckDB and on a PostgreSQL server that the test starts."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import duckdb
import pytest

from fedcm_lightning.errors import FedcmError
from fedcm_lightning.tables.readers.databases import read_database

TABLE = "CREATE TABLE people AS SELECT n AS id, CAST(n / 2.0 AS DECIMAL(4, 1)) AS dose FROM generate_series(1, 3) s(n)"


@pytest.fixture(scope="module")
def in_duckdb(tmp_path_factory):
    with duckdb.connect(path := tmp_path_factory.mktemp("site") / "north.duckdb") as connection:
        connection.sql(TABLE)
    return str(path)


@pytest.fixture(scope="module")
def in_postgres():
    """It listens on a socket in its own folder, and on no port."""
    psycopg = pytest.importorskip("psycopg", reason="the postgres extra isn't installed")
    if not (control := shutil.which("pg_ctl")):
        pytest.skip("PostgreSQL's server isn't installed")
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, user or os.geteuid())

        def pg_ctl(*words):
            subprocess.run(
                [Path(control).resolve(), *words, "-s", "-D", f"{folder}/data"], user=user, cwd=folder, check=True
            )

        pg_ctl("init", "-o", "-U owner -A trust --no-sync")
        pg_ctl("start", "-l", f"{folder}/log", "-o", f"-c listen_addresses='' -k {folder}")
        try:
            with psycopg.connect(address := f"postgresql://owner:s3cret@/postgres?host={folder}") as connection:
                connection.execute(TABLE)
            yield address
        finally:
            pg_ctl("stop", "-m", "immediate")


@pytest.fixture(params=["in_duckdb", "in_postgres"])
def database(request):
    return request.getfixturevalue(request.param)


def test_a_query_gives_its_rows_from_text_or_from_a_file(database, tmp_path):
    (file := tmp_path / "cohort.sql").write_text(text := "SELECT * FROM people WHERE id % 2 = 1 ORDER BY id;\n")
    for query in (text, str(file)):
        assert read_database(database, query).to_dict("list") == {"id": [1, 3], "dose": [0.5, 1.5]}


@pytest.mark.parametrize(
    "query",
    ["DELETE FROM people", "DELETE FROM people RETURNING id", "SELECT 1; COMMIT; DROP TABLE people", "SELECT none"],
)
def test_nothing_is_written_and_no_password_shows(database, query):
    with pytest.raises(FedcmError, match=r"dataset\.query") as caught:
        read_database(database, query)
    assert "s3cret" not in str(caught.value) and len(read_database(database, "SELECT * FROM people")) == 3
