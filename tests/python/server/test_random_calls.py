"""A short run of random_calls.py, which runs for any time by itself."""

import pytest
import random_calls


@pytest.mark.parametrize("seed", [1, 2])
def test_random_calls_with_stops_and_kills_give_only_right_results(seed):
    counts = random_calls.run(seed, steps=400)
    assert counts["outputs checked"] > 500
    assert counts["kill"] + counts["stop"] > 0
