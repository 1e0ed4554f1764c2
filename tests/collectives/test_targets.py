from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tailrace as tr
from tailrace.collectives.targets import targets


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 7)), max_size=40), st.integers(1, 8))
def test_loads_are_as_even_as_a_plans_and_then_stay(rows, ranks):
    lengths, homes = np.array(rows, np.int64).reshape(-1, 2).T
    costs, homes = lengths.astype(float), homes % ranks
    places = targets(costs, homes, ranks, 0)
    assert np.bincount(places, costs, ranks).max() <= tr.plan(lengths, ranks=ranks).tokens.max()
    assert np.array_equal(targets(costs, places, ranks, 0), places)
    assert np.array_equal(places[costs == 0], homes[costs == 0])


@pytest.mark.parametrize("ranks", [4, 32])
def test_little_more_than_the_surplus_moves(ranks):
    random = np.random.default_rng(0)
    costs = np.ceil(
        random.lognormal(7, 0.8, (ranks * 8, 1)) * random.lognormal(0, 0.3, (ranks * 8, 8))
    ).ravel()
    homes = np.repeat(np.arange(ranks), 64)
    places, loads = targets(costs, homes, ranks, 0.005), np.bincount(homes, costs)
    assert np.bincount(places, costs).max() <= 1.006 * loads.mean()
    assert 0 < costs[places != homes].sum() <= 1.2 * (loads - loads.mean()).clip(0).sum()


def test_where_no_trade_helps_a_plan_is_laid_over_the_ranks():
    costs = np.array([3.0, 3, 2, 2, 2, 6])
    with mock.patch("tailrace.collectives.targets._repair", return_value=None):
        assert targets(costs, np.array([2, 2, 0, 0, 2, 1]), 3, 0).tolist() == [2, 2, 0, 0, 0, 1]
