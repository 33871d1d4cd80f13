"""Create the head row and the table of records."""

import uuid

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

from scheduler_worker.storage.ledger.migrations.tables import create_if_missing

revision = "0001"
down_revision = None


def upgrade() -> None:
    head = create_if_missing(
        "scheduler_head",
        sa.Column("ledger_id", sa.String(36), primary_key=True),
        sa.Column("sequence", sa.BigInteger, nullable=False),
        sa.Column("purged_to", sa.BigInteger, nullable=False),
    )
    if op.get_bind().execute(sa.select(head)).first() is None:
        op.bulk_insert(head, [{"ledger_id": str(uuid.uuid4()), "sequence": 0, "purged_to": 0}])
    create_if_missing(
        "scheduler_records",
        sa.Column("kind", sa.String(32), primary_key=True),
        # Room for 255 characters of four bytes each.
        sa.Column(
            "id", sa.LargeBinary().with_variant(sa.VARBINARY(1020), "mysql"), primary_key=True
        ),
        sa.Column("sequence", sa.BigInteger, nullable=False, index=True),
        sa.Column("body", sa.Text().with_variant(mysql.LONGTEXT(), "mysql")),
        sa.Column("written_at", sa.Double, nullable=False),
    )
