"""Tombstones for stored files, and the data directory's id. Deletes deleted sessions' jobs."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

# A session that is newer than a job only has the name of the job's deleted session.
_SESSION_IS_DELETED = """version_id IS NULL AND NOT EXISTS (
    SELECT 1 FROM sessions WHERE name = jobs.session AND created_at <= jobs.created_at
)"""


def upgrade() -> None:
    op.create_table(
        "deleted_files",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("deleted_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_deleted_files")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "data_directory",
        sa.Column("id", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_data_directory")),
    )
    op.execute(
        sa.text(
            "INSERT INTO deleted_files SELECT DISTINCT file, :now FROM jobs "
            f"WHERE file IS NOT NULL AND {_SESSION_IS_DELETED}"
        ).bindparams(now=time.time())
    )
    op.execute(f"DELETE FROM jobs WHERE {_SESSION_IS_DELETED}")
