"""Creates tables in such a way that a migration which was killed can be run again.

MariaDB commits each table and each index on its own, so a kill can leave any of them behind.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op


def create_if_missing(name: str, *columns: sa.schema.SchemaItem, **options: Any) -> sa.Table:
    table = sa.Table(name, sa.MetaData(), *columns, mysql_engine="InnoDB", **options)
    table.create(op.get_bind(), checkfirst=True)
    for index in table.indexes:
        index.create(op.get_bind(), checkfirst=True)
    return table
