"""Cursor pagination, shared by all list routes."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel

Item = TypeVar("Item")
PAGE_SIZE = 50
_CURSOR_DESCRIPTION = "The `next` of the page before."

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items to give.")]
Search = Annotated[str, Query(max_length=100, pattern=r"^[^\x00]*$", description="A part of the name, in any case.")]
NumberCursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,9}$", description=_CURSOR_DESCRIPTION)]
NameCursor = Annotated[str | None, Query(pattern=r"^[A-Za-z0-9._-]{1,100}$", description=_CURSOR_DESCRIPTION)]


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None
    """The `cursor` of the next page, if there is one."""


def page_of(items: Sequence[Item], limit: int, cursor_after: Callable[[Item], object]) -> dict[str, Any]:
    """Builds a page from up to `limit + 1` items. The extra one shows that there is a next page."""
    return {"items": items[:limit], "next": str(cursor_after(items[limit - 1])) if len(items) > limit else None}


def offset_page(fetch: Callable[[int, int], Sequence[Any]], cursor: str | None, limit: int) -> dict[str, Any]:
    """A page whose cursor is an offset, for items with stable positions. `fetch` takes a start and a stop."""
    start = int(cursor or 0)
    return page_of(fetch(start, start + limit + 1), limit, lambda _: start + limit)
