from tests.ops.soak import soak


def test_a_short_soak():
    outcomes, problems = soak(600, victims=["engine", "postprocessing"])
    assert problems == []
    assert outcomes.total() == 600
    # Nine kinds of request, refusals for overload and failures from the kills all took place.
    assert len(outcomes) == 11, outcomes
