"""Create the tables of decisions, of the names that they are found by, and of a shadow's tally."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), "mysql")


def upgrade() -> None:
    op.create_table(
        "scheduler_decisions",
        sa.Column("id", _SERIAL, primary_key=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("project", sa.BigInteger, nullable=False),
        sa.Column("body", _BYTES, nullable=False),
        mysql_engine="InnoDB",
    )
    op.create_table(
        "scheduler_decision_names",
        sa.Column("time", sa.Double, primary_key=True),
        sa.Column("name", sa.BigInteger, primary_key=True, index=True),
        mysql_engine="InnoDB",
        sqlite_with_rowid=False,
    )
    op.create_table(
        "scheduler_comparisons",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
        sa.Column("verdict", sa.String(16), nullable=False),
        sa.Column("seconds", sa.Double),
        sa.Column("differences", _BYTES),
        mysql_engine="InnoDB",
    )
