"""The quick estimate of a reply's size never lets through one that the broker would refuse."""

from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from scheduler_worker.bus.wire import reply

TEXT = st.text() | st.text('"\\\n\x00\x7f,:é')
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
)


@given(JSON)
@example(100 * "\x7f")
@example(100 * "é")
@example(100 * [""])
@example(100 * [float("-inf")])
def test_a_reply_fits_up_to_its_exact_size_and_no_further(value):
    size = reply.size_in_message(value)

    with mock.patch.object(reply, "MAX_REPLY_BYTES", size):
        assert reply.fits_a_message(value)
    with mock.patch.object(reply, "MAX_REPLY_BYTES", size - 1):
        assert not reply.fits_a_message(value)
