from pathlib import Path

import pytest
from sqlalchemy import create_engine
from sqlalchemy.exc import OperationalError

from api.problems import problem_of


def test_a_full_disk_is_a_507_whether_a_file_or_the_database_meets_it():
    with pytest.raises(OSError) as from_file:
        Path("/dev/full").write_bytes(b"x")
    engine = create_engine("sqlite://")
    with engine.connect() as connection, pytest.raises(OperationalError) as from_database:
        connection.exec_driver_sql("PRAGMA max_page_count=1")
        connection.exec_driver_sql("CREATE TABLE t (x)")
    engine.dispose()
    for raised in (from_file, from_database):
        problem = problem_of(raised.value)
        assert (problem.status, problem.code) == (507, "disk_full")
