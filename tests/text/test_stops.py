from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import seeded
from tokentide.text.stops import StopMatcher

LETTERS = "ab鱻"


def first_stop(text, stops):
    """Where the earliest stop string ends, and the longest that ends there."""
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(found, key=len)
    return None


@seeded
@given(
    pieces=st.lists(st.text(LETTERS, max_size=4), max_size=10),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=5), min_size=1, max_size=4),
)
def test_the_match_and_what_is_held_back_agree_with_a_plain_search(pieces, stops):
    matcher, text = StopMatcher(stops), ""
    for piece in pieces:
        text += piece
        match, expected = matcher.add(piece), first_stop(text, stops)
        assert (match and (len(text) - match.chars_after, match.stop)) == expected
        if match:
            return
        tails = [text[start:] for start in range(len(text) + 1)]
        held = next(tail for tail in tails if any(stop.startswith(tail) for stop in stops))
        assert matcher.held_chars == len(held)
