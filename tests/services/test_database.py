import sqlite3
from contextlib import closing

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from app.services.database import MIGRATIONS, Database
from app.services.errors import StartError
from models.tables import Base


def test_the_migrations_give_the_tables_that_the_code_declares(tmp_path):
    Database(tmp_path / "db").close()
    engine = create_engine(f"sqlite:///{tmp_path}/db")
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
    engine.dispose()


def test_a_flow_from_before_pins_is_kept_unpinned(tmp_path):
    engine, config = create_engine(f"sqlite:///{tmp_path}/db"), Config()
    config.set_main_option("script_location", str(MIGRATIONS))
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0002")
        connection.exec_driver_sql("INSERT INTO sessions VALUES (1, 'default', '{}', 0)")
        connection.exec_driver_sql(
            "INSERT INTO flow_versions (session_id, name, number, definition, files, created_at) "
            "VALUES (1, 'old', 3, '{}', '{}', 0)"
        )
    Database(tmp_path / "db").close()
    with engine.connect() as connection:
        rows = connection.exec_driver_sql("SELECT name, number, pinned FROM flow_versions")
        assert rows.all() == [("old", 3, 0)]
    engine.dispose()


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    Database(tmp_path / "db").close()
    with closing(sqlite3.connect(tmp_path / "db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'future'")
    with pytest.raises(StartError, match="newer release"):
        Database(tmp_path / "db")
