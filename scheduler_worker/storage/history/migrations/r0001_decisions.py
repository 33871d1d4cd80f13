"""Create the tables of decisions, of the names that they are found by, and of a shadow's tally."""

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from scheduler_worker.storage.ledger.migrations.tables import create_if_missing

revision = "0001"
down_revision = None

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")


def upgrade() -> None:
    create_if_missing(
        "scheduler_decisions",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("project", sa.BigInteger, nullable=False),
        sa.Column("body", _BYTES, nullable=False),
    )
    create_if_missing(
        "scheduler_decision_names",
        sa.Column("time", sa.Double, primary_key=True),
        sa.Column("name", sa.BigInteger, primary_key=True, index=True),
        sqlite_with_rowid=False,
    )
    create_if_missing(
        "scheduler_comparisons",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
        sa.Column("verdict", sa.String(16), nullable=False),
        sa.Column("seconds", sa.Double),
        sa.Column("differences", _BYTES),
    )
