"""The source that each version of a graph or flow was uploaded from."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table in ("versions", "flow_versions"):
        op.add_column(table, sa.Column("source", sa.String(), nullable=True))
