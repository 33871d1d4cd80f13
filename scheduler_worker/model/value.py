"""The base of all values, and the bounded numbers that they hold."""

from typing import Annotated

import msgspec

# The largest whole number that a float64 column holds exactly.
LARGEST_FIGURE = 2**53

Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_FIGURE)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=LARGEST_FIGURE)]
Figure = Count | Amount
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]

# A compute host's name and the name of one of its nodes.
NodeKey = tuple[str, str]


class Value(msgspec.Struct, frozen=True, gc=False):
    """Immutable, and never in a reference cycle, so the garbage collector can skip it."""
