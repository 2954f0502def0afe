"""Runs the migrations on the server's connection, or on `-x database=FILE` from the shell."""

from alembic import context
from sqlalchemy import Connection, create_engine

from models.tables import Base


def migrate(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=Base.metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    migrate(context.config.attributes["connection"])
else:
    path = context.get_x_argument(as_dictionary=True)["database"]
    with create_engine(f"sqlite:///{path}").begin() as own_connection:
        migrate(own_connection)
