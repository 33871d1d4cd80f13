"""The base of all values, and the bounded numbers and texts that they hold."""

from typing import Annotated

import msgspec

from scheduler_worker.model.limits import MAX_IDENTIFIER_LENGTH, MAX_TEXT_LENGTH

# The largest whole number that a float64 column holds exactly.
LARGEST_FIGURE = 2**53

Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_FIGURE)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=LARGEST_FIGURE)]
Figure = Count | Amount
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
# For what arrives. Not for records: the first release stored text of any length.
Identifier = Annotated[str, msgspec.Meta(max_length=MAX_IDENTIFIER_LENGTH)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)]

# A compute host's name and the name of one of its nodes.
NodeKey = tuple[str, str]


class Value(msgspec.Struct, frozen=True, gc=False):
    """Immutable, and never in a reference cycle, so the garbage collector can skip it."""
