"""JsonFilter: a tenant's own test of a host, such as `[">=", "$free_ram_mb", 1024]`."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from scheduler_worker.engine.filters.resources import (
    describe_flavor,
    flavor_capacity,
    why_flavor_does_not_fit,
)
from scheduler_worker.model.limits import MAX_QUERY_DEPTH, MAX_QUERY_TERMS
from scheduler_worker.plugin import Column, Filter, HostState, Mask, NoValidHost, Request, Search
from scheduler_worker.state.fleet.capabilities import ATTRIBUTES, Capability
from scheduler_worker.state.fleet.fleet import Fleet

# Each variable may need a column of its own, and the fleet caches only so many columns.
MAX_QUERY_VARIABLES = 32

_COMPARISONS = {
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_OPERATORS = (*_COMPARISONS, "in", "and", "or", "not")


class JsonFilter(Filter):
    """Passes hosts that match the `query` hint.

    If a request names this filter and has no query, the flavor must fit the host's free RAM and
    disk, as in the Nova of 2011.
    """

    hints = ("query",)

    def applies(self, request: Request) -> bool:
        is_named = any(name.endswith("JsonFilter") for name in request.filter_names)
        return is_named or bool(request.hint("query"))

    def mask(self, search: Search) -> Mask:
        text = search.request.hint("query")
        if not text:
            return flavor_capacity(search) >= 1
        return np.broadcast_to(_evaluate(_parse(text), search.fleet), len(search.fleet))

    def capacity(self, search: Search) -> Column:
        return super().capacity(search) if search.request.hint("query") else flavor_capacity(search)

    def has_exact_capacity(self, request: Request) -> bool:
        terms = _terms(_parse(request.hint("query") or "[]"))
        variables = map(_variable, filter(_is_variable, terms))
        return self.once_per_request or not any(each and each.counts_claims for each in variables)

    def requirement(self, request: Request) -> str:
        return "a match for the query hint" if request.hint("query") else describe_flavor(request)

    def why_not(self, host: HostState, search: Search) -> str:
        text = search.request.hint("query")
        if not text:
            return why_flavor_does_not_fit(host, search.request)
        readings = {
            f"{term} is {_shown(_variable(term), host)}": None
            for term in _terms(_parse(text))
            if _is_variable(term)
        }
        return f"fails the query: {', '.join(readings) or 'it is never true'}"


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> list[Any]:
    try:
        query = msgspec.json.decode(text) or []
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise _refusal(f"it is not JSON ({error})") from None
    if not isinstance(query, list):
        raise _refusal('it is not a list such as [">=", "$free_ram_mb", 1024]')
    terms = list(itertools.islice(_terms(query), MAX_QUERY_TERMS + 1))
    if len(terms) > MAX_QUERY_TERMS:
        raise _refusal(f"it has more than {MAX_QUERY_TERMS} terms")
    if len(set(filter(_is_variable, terms))) > MAX_QUERY_VARIABLES:
        raise _refusal(f"it reads more than {MAX_QUERY_VARIABLES} variables")
    return query


def _terms(query: list[Any], depth: int = 1) -> Iterator[Any]:
    """Yield the arguments at every depth. Raise NoValidHost for a bad operator or deep nesting."""
    if depth > MAX_QUERY_DEPTH:
        raise _refusal(f"it is nested more than {MAX_QUERY_DEPTH} deep")
    if query and query[0] not in _OPERATORS:
        raise _refusal(f"{query[0]!r:.40} is not one of {' '.join(_OPERATORS)}")
    for term in query[1:]:
        yield term
        if isinstance(term, list):
            yield from _terms(term, depth + 1)


def _refusal(fault: str) -> NoValidHost:
    return NoValidHost(f"The query hint cannot be used: {fault}.")


def _is_variable(term: Any) -> bool:
    return isinstance(term, str) and term.startswith("$")


def _variable(term: str) -> Capability | None:
    first, *rest = term[1:].split(".")
    if first in ("capabilities", "compute") and rest:
        return Capability(tuple(rest))
    return Capability((first, *rest)) if first in ATTRIBUTES else None


def _shown(variable: Capability | None, host: HostState) -> str:
    value = variable.of(host) if variable else None
    return "missing" if value is None else repr(value)


class _Operand(NamedTuple):
    """An argument of an operator: a constant, or a column with a value for each node.

    A value's type may differ from node to node, so it is held as a number, as a truth value and as
    text. Numbers compare only with numbers, and text only with text.
    """

    number: Any
    is_true: Any
    is_text: Any = np.False_
    text: Any = ""


def _as_number(value: Any) -> float:
    is_number = isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return float(value) if is_number else math.nan


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


# For each field of _Operand, this gives the function that converts a value, and the column's type.
_CONVERSIONS: list[tuple[Callable[[Any], Any], type]] = [
    (_as_number, float),
    (bool, bool),
    (_is_text, bool),
    (_as_text, object),
]


def _operand(term: Any, fleet: Fleet) -> _Operand:
    if isinstance(term, list):
        verdict = _evaluate(term, fleet)
        return _Operand(verdict, verdict)
    if not _is_variable(term):
        return _Operand._make(np.asarray(read(term), kind) for read, kind in _CONVERSIONS)
    variable = _variable(term)
    if variable is None:
        return _operand(None, fleet)
    if (figure := variable.figure(fleet)) is not None:
        return _Operand(figure, np.abs(figure) > 0)
    return _Operand._make(variable.judge(fleet, read, read, kind) for read, kind in _CONVERSIONS)


def _evaluate(query: list[Any], fleet: Fleet) -> Any:
    """Return a mask of the nodes that match the query, or one boolean that holds for all."""
    if not query:
        return np.True_
    sign, operands = query[0], [_operand(term, fleet) for term in query[1:]]
    if sign in ("and", "or", "not"):
        verdicts = [operand.is_true for operand in operands]
    elif len(operands) < 2:
        return np.False_
    else:
        compare = _COMPARISONS.get(sign, operator.eq)
        verdicts = [_compare(compare, operands[0], other) for other in operands[1:]]
    if sign in ("or", "in"):
        return functools.reduce(operator.or_, verdicts, np.False_)
    all_hold = functools.reduce(operator.and_, verdicts, np.True_)
    return ~all_hold if sign == "not" else all_hold


def _compare(compare: Callable[[Any, Any], Any], left: _Operand, right: _Operand) -> Any:
    verdict, both_text = compare(left.number, right.number), left.is_text & right.is_text
    return verdict | (both_text & compare(left.text, right.text)) if both_text.any() else verdict
