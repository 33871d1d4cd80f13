"""The base of all values, and the bounded numbers and texts that they hold."""

from typing import Annotated

import msgspec

from scheduler_worker.model.limits import MAX_IDENTIFIER_LENGTH, MAX_TEXT_LENGTH

# A float64 column holds every whole number up to this one exactly.
LARGEST_FIGURE = 2**53

Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_FIGURE)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=LARGEST_FIGURE)]
# A figure is a reported quantity, which stays an int if it was sent as one.
Figure = Count | Amount
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=255)]
# Use these two for input only. Stored records may hold longer text, and must still be read.
Identifier = Annotated[str, msgspec.Meta(max_length=MAX_IDENTIFIER_LENGTH)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)]

# A node is identified by its compute host's name and its own name.
NodeKey = tuple[str, str]


class Value(msgspec.Struct, frozen=True, gc=False):
    """An immutable struct. It is never in a reference cycle, so the garbage collector skips it."""
