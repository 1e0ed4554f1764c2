import copy
import dataclasses
import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.balance import attention_cost, plan
from tailrace.errors import InputError


def checked(lengths, **options):
    """Plan, and check everything that holds for every plan."""
    result = plan(lengths, **options)
    lengths = np.array(lengths, np.int64)
    rows, ranks, steps = len(lengths), options.get("ranks", 1), result.steps
    batches = [batch for rank in result.indices for batch in rank]
    assert [len(rank) for rank in result.indices] == [steps] * ranks
    assert all(batch.dtype == np.int64 and (np.diff(batch) > 0).all() for batch in batches)
    assert np.array_equal(np.concatenate(batches), result.order)
    assert np.array_equal(result.order[result.inverse], np.arange(rows))
    assert result.sizes.shape == result.tokens.shape == (result.ranks, steps) == (ranks, steps)
    assert result.sizes.ravel().tolist() == [len(batch) for batch in batches]
    assert result.tokens.ravel().tolist() == [lengths[batch].sum() for batch in batches]

    multiple = options.get("step_multiple", 1)
    least = -(-options.get("min_steps", 1) // multiple) * multiple
    assert steps >= least and steps % multiple == 0
    if options.get("max_tokens") is None:
        assert steps == least
    else:
        assert result.tokens.max() <= options["max_tokens"]

    counts = result.sizes.sum(axis=1)
    assert np.array_equal(np.count_nonzero(result.sizes, axis=1), np.minimum(counts, steps))
    if (groups := options.get("groups")) is not None:
        owners = np.repeat(np.arange(ranks), counts)[result.inverse]
        assert len(set(zip(groups, owners, strict=True))) == len(set(groups))
        assert np.count_nonzero(counts) == min(len(set(groups)), ranks)
    else:
        assert np.count_nonzero(result.sizes) == min(rows, ranks * steps)
        if options.get("equal_rows"):
            assert np.ptp(counts) <= 1
    return result


def long_tailed(rows, seed=0):
    return np.minimum(np.random.default_rng(seed).lognormal(7.3, 0.8, rows), 16384).astype(int) + 200


def waiting(result, costs):
    """How much longer the steps take than the mean rank's work."""
    loads = np.array([[costs[batch].sum() for batch in rank] for rank in result.indices])
    return loads.max(axis=0).sum() / loads.sum(axis=1).mean() - 1


def all_loads(lengths, parts):
    """The parts' tokens and rows, under every assignment there is."""
    inside = np.array(list(itertools.product(range(parts), repeat=len(lengths))))[..., None] == range(parts)
    return (inside * lengths[:, None]).sum(axis=1), inside.sum(axis=1)


@st.composite
def problems(draw):
    cap = draw(st.sampled_from([1, 8, 100, 10**9]))
    rows = draw(st.integers(0, 40))
    longest = cap // draw(st.sampled_from([1, 2, 5]))
    lengths = draw(st.lists(st.integers(0, longest), min_size=rows, max_size=rows))
    costs = [attention_cost(1), np.sqrt, np.zeros_like, lambda lengths: lengths % 3]
    optional = {
        "max_tokens": st.just(cap),
        "min_steps": st.integers(1, 6),
        "step_multiple": st.integers(1, 4),
        "equal_rows": st.booleans(),
        "groups": st.lists(st.integers(0, 9), min_size=rows, max_size=rows),
        "cost": st.sampled_from(costs),
    }
    return lengths, draw(st.fixed_dictionaries({"ranks": st.integers(1, 6)}, optional=optional))


@settings(max_examples=500)
@given(problems())
def test_every_mix_of_options_keeps_the_invariants(problem):
    lengths, options = problem
    assert checked(lengths, **options) == plan(lengths, **options)


@pytest.mark.parametrize("equal_rows", [False, True])
def test_partitions_are_mostly_optimal_and_never_far_off(equal_rows):
    random, ratios = np.random.default_rng(0), []
    for _ in range(200):
        lengths, ranks = random.integers(1, 100, random.integers(2, 9)), int(random.integers(2, 4))
        tokens, rows = all_loads(lengths, ranks)
        best = (tokens[np.ptp(rows, axis=1) <= 1] if equal_rows else tokens).max(axis=1).min()
        ratios.append(checked(lengths, ranks=ranks, equal_rows=equal_rows).tokens.max() / best)
    assert max(ratios) < 1.05
    assert ratios.count(1) >= 190


@pytest.mark.parametrize(("ranks", "equal_rows"), [(1, False), (2, False), (2, True)])
def test_one_step_fewer_is_impossible(ranks, equal_rows):
    random, searched = np.random.default_rng(1), 0
    for _ in range(80):
        lengths = random.integers(3, 14, 7)
        fewer = checked(lengths, ranks=ranks, max_tokens=20, equal_rows=equal_rows).steps - 1
        if lengths.sum() <= 20 * ranks * fewer:
            tokens, rows = all_loads(lengths, ranks * fewer)
            fits = tokens.max(axis=1) <= 20
            if equal_rows:
                fits &= np.ptp(rows.reshape(-1, ranks, fewer).sum(axis=2), axis=1) <= 1
            assert not fits.any(), lengths
            searched += 1
    assert searched


@pytest.mark.parametrize(("rows", "ranks"), [(10, 3), (60, 8), (2, 4), (0, 3)])
def test_rows_need_not_divide_by_ranks(rows, ranks):
    assert np.ptp(checked([5] * rows, ranks=ranks).sizes) <= 1


def test_a_rank_with_little_work_keeps_step():
    result = checked([8, 8, 8, 2], ranks=2, max_tokens=8, groups=["a", "a", "a", "b"])
    assert sorted(result.tokens.tolist()) == [[2, 0, 0], [8, 8, 8]]


def test_balance_never_breaks_the_cap():
    assert checked([7] * 8, max_tokens=8).steps == 8


def test_a_row_may_fill_the_cap_but_not_exceed_it():
    assert checked([3, 20], max_tokens=20).steps == 2
    with pytest.raises(InputError, match="row 1 has 21 tokens, more than max_tokens=20"):
        plan([3, 21], ranks=2, max_tokens=20)


def test_other_ranks_work_while_one_runs_a_long_row():
    assert checked([100] + [10] * 14, ranks=2, min_steps=2).tokens.tolist() == [[100, 20], [100, 20]]


@pytest.mark.parametrize(
    "options", [{}, {"equal_rows": True}, {"groups": np.arange(4096) // 8}, {"cost": attention_cost(4096)}]
)
@pytest.mark.parametrize("ranks", [1, 8, 64])
def test_long_tailed_rows_reach_the_lower_bound_with_even_steps(ranks, options):
    lengths = long_tailed(4096)
    result = checked(lengths, ranks=ranks, max_tokens=32768, **options)
    assert result.steps == -(-lengths.sum() // (ranks * 32768))
    assert waiting(result, options.get("cost", np.asarray)(lengths)) < 0.005


def test_rows_near_the_cap_pack_within_a_percent():
    lengths = np.random.default_rng(0).integers(1, 8193, 4096)
    assert checked(lengths, max_tokens=8192).steps <= 1.01 * lengths.sum() / 8192


def test_the_cost_is_balanced_in_place_of_tokens():
    assert checked([4, 2, 2, 2, 2], ranks=2).tokens.tolist() == [[6], [6]]
    assert checked([4, 2, 2, 2, 2], ranks=2, cost=np.square).tokens.tolist() == [[4], [8]]
    assert attention_cost(10)(np.array([0, 60, 120])).tolist() == [0, 120, 360]


def test_an_uneven_cost_adds_no_step():
    assert checked([4, 2, 2, 2, 2], ranks=2, max_tokens=6, cost=np.square).steps == 1
    assert checked([4, 2, 2, 2, 2], ranks=2, max_tokens=6, cost=np.square, groups=range(5)).steps == 1


@pytest.mark.parametrize("sizes", [[4] * 12, [6, 2, 4, 4, 1, 3, 5, 3, 8, 4, 4, 4]])
def test_equal_rows_with_groups(sizes):
    groups = np.repeat(np.arange(12), sizes)
    result = checked(long_tailed(48), ranks=4, groups=groups, equal_rows=True)
    assert result.sizes.tolist() == [[12]] * 4


@pytest.mark.parametrize(
    "convert",
    [tuple, torch.tensor, lambda x: list(torch.tensor(x)), np.uint8, lambda x: np.array(x, object)],
)
def test_any_sequence_of_integers(convert):
    lengths, groups = [200, 0, 255, 17, 90], [0, 1, 2, 1, 0]
    expected = plan(lengths, ranks=2, max_tokens=300, groups=groups)
    assert plan(convert(lengths), ranks=2, max_tokens=300, groups=convert(groups)) == expected


def test_the_callers_array_is_left_alone():
    lengths = np.array([3, 1, 2])
    result = plan(lengths, cost=lambda lengths: np.square(lengths, out=lengths))
    assert lengths.tolist() == [3, 1, 2] and lengths.flags.writeable
    assert result.tokens.tolist() == [[6]]


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1, -2], {}, "row 1 has a negative length, -2"),
        ([1.5], {}, r"lengths must be a flat sequence of integers, not \[1.5\]"),
        ([True], {}, "lengths must be"),
        ([[1], [2]], {}, "lengths must be"),
        ([[1], [2, 3]], {}, "lengths must be"),
        (None, {}, "lengths must be"),
        ([2**62] * 4, {}, "lengths must add up"),
        ([1], {"ranks": 0}, "ranks must be"),
        ([1], {"max_tokens": 0}, "max_tokens must be"),
        ([1], {"min_steps": 1.5}, "min_steps must be"),
        ([1], {"step_multiple": -1}, "step_multiple must be"),
        ([9, 1, 30], {"max_tokens": 8}, "row 0 has 9 .*; 2 rows are too long, the longest 30"),
        ([1, 2], {"groups": [0]}, "each of the 2 rows, not 1"),
        ([1, 2], {"groups": [0, None]}, "groups must be"),
        ([1, 2], {"cost": "tokens"}, "cost must be a function"),
        ([1, 2], {"cost": np.sum}, r"cost\(lengths\) must be"),
        ([1, 2], {"cost": np.negative}, "row 0 costs -1"),
        ([1, 2], {"cost": lambda lengths: [1, np.nan]}, "row 1 costs nan"),
    ],
)
def test_bad_input_is_named(lengths, options, message):
    with pytest.raises(InputError, match=message):
        plan(lengths, **options)


def test_a_plan_is_a_value_whose_arrays_index_tensors():
    result = plan([1500, 1000, 400, 200], ranks=2, max_tokens=1500)
    assert repr(result).startswith("Plan(rows=4, ranks=2, steps=2, tokens per rank 1,400 to 1,700")
    assert result != plan([1500, 1000, 400, 201], ranks=2, max_tokens=1500)
    for same in (result, pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert same == result and hash(same) == hash(result)
        for array in (same.order, same.inverse, same.tokens, same.sizes, same.indices[0][0]):
            assert array.flags.writeable  # or torch warns, though only once in a process
        rows = torch.arange(4)
        assert rows[same.order][same.inverse].equal(rows)
        with pytest.raises(dataclasses.FrozenInstanceError):
            same.indices = ()


def test_another_process_makes_the_same_plan_without_torch():
    call = "plan([i * 37 % 101 for i in range(80)], ranks=3, max_tokens=300, groups=list('abcdefgh' * 10))"
    code = f"import sys; from tailrace import plan; print({call}.order.tolist(), 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output == f"{eval(call).order.tolist()} False\n"


@pytest.mark.parametrize("large", [2**63, 2**127])
@pytest.mark.parametrize("form", [list, lambda groups: np.array(groups, object)])
def test_groups_may_be_hashes_of_any_size(large, form):
    planned = plan([5] * 6, ranks=3, groups=form([large, large + 1, -7] * 2))
    assert sorted(steps[0].tolist() for steps in planned.indices) == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(InputError, match="integers or strings"):
        plan([5, 5], groups=form([large, 0.5]))
