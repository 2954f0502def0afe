"""A flow's pin, and the version numbers that it has used."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column(
        "flow_versions", sa.Column("pinned", sa.Boolean(), nullable=False, server_default="0")
    )
    op.add_column(
        "flow_versions", sa.Column("last_number", sa.Integer(), nullable=False, server_default="0")
    )
