"""What the calls that answer a page at a time have in common."""

from typing import Annotated, Any, TypeVar

import msgspec

from scheduler_worker.bus.wire.reply import fits_a_message
from scheduler_worker.model.parsing import parse

T = TypeVar("T")

_Limit = Annotated[int, msgspec.Meta(ge=1)]


def read_page(marker: Any, limit: Any, most: int) -> tuple[str, int]:
    """The marker after which the page begins, and the page's size.

    A marker is a sort key, so paging goes on even if the marked item has gone.
    """
    after = parse(marker or "", str, "marker")
    return after, most if limit is None else min(parse(limit, _Limit, "limit"), most)


def within_message_limit(page: list[T]) -> list[T]:
    while len(page) > 1 and not fits_a_message(page):
        page = page[: len(page) // 2]
    return page
