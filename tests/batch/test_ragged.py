import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rows import DTYPES, plain, raggeds, random_tensor, sizes

from tailrace import InputError, Ragged

numbers = st.lists(st.integers(-9, 9), max_size=4)
bounds = st.none() | st.integers(-5, 5)


def rows_of(ragged):
    return [plain(row) for row in ragged]


@given(st.lists(numbers, max_size=5))
def test_lists_are_values_and_offsets(rows):
    ragged = Ragged.from_list(rows)
    assert ragged.tolist() == [row.tolist() for row in ragged] == rows
    assert ragged.values.tolist() == [number for row in rows for number in row]
    assert ragged.lengths.tolist() == [len(row) for row in rows]
    assert ragged.lengths.dtype == ragged.offsets.dtype == np.int64
    assert Ragged(ragged.values, ragged.offsets).equals(ragged)


@given(st.lists(st.lists(numbers, max_size=3), max_size=4).filter(any))
def test_a_row_may_be_a_list_of_sequences(rows):
    ragged = Ragged.from_list(rows)
    assert ragged.tolist() == [[sequence.tolist() for sequence in row] for row in ragged] == rows
    assert ragged.lengths.tolist() == [sum(map(len, row)) for row in rows]
    assert ragged.counts.tolist() == [len(row) for row in rows]
    assert ragged.sequences.tolist() == [sequence for row in rows for sequence in row]
    assert ragged.join(ragged).tolist() == [row + row for row in rows]


@pytest.mark.parametrize("lengths", [[5, 5], [4, 4], [5, 7], [5]])
def test_the_ragged_axis_never_depends_on_the_values(lengths):
    ragged = Ragged.from_list([torch.ones(length, 4) for length in lengths])
    assert (ragged.values.shape, ragged.lengths.tolist(), ragged.counts) == ((sum(lengths), 4), lengths, None)


def test_rows_of_mixed_kinds():
    assert Ragged.from_list([np.array([1, 2])[::-1], [], torch.tensor([3]), (4,)]).tolist() == [
        [2, 1],
        [],
        [3],
        [4],
    ]
    assert Ragged.from_list([torch.ones(1), [2]], dtype=torch.float64).dtype == torch.float64
    assert Ragged.from_list([[], [0.5]]).dtype == torch.float32


@given(st.data(), st.integers(1, 5).flatmap(raggeds), bounds, bounds, st.sampled_from([None, 2, -1]))
def test_rows_move_as_in_a_list(data, ragged, start, stop, step):
    rows = rows_of(ragged)
    indices = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1), max_size=6))
    assert rows_of(ragged[indices]) == [rows[index] for index in indices]
    assert rows_of(ragged[start:stop:step]) == rows[start:stop:step]
    assert rows_of(Ragged.concat(ragged.split(data.draw(sizes(len(rows)))))) == rows


@given(st.lists(st.tuples(numbers, numbers, st.integers(-5, 5)), max_size=5), bounds, bounds)
def test_joining_and_slicing_within_rows(rows, start, stop):
    left, right = (Ragged.from_list(row[side] for row in rows) for side in (0, 1))
    assert left.join(right, left).tolist() == [a + b + a for a, b, _ in rows]
    assert left[:, start:stop].tolist() == [a[start:stop] for a, _, _ in rows]
    assert left[:, [own for _, _, own in rows] :].tolist() == [a[own:] for a, _, own in rows]


@given(st.lists(numbers, max_size=5), st.sampled_from(["left", "right"]), st.none() | st.integers(4, 6))
def test_padding(rows, side, length):
    padded, mask = Ragged.from_list(rows).to_padded(side=side, value=99, length=length)
    width = max(map(len, rows), default=0) if length is None else length
    pads = [[99] * (width - len(row)) for row in rows]
    assert padded.tolist() == [
        p + row if side == "left" else row + p for p, row in zip(pads, rows, strict=True)
    ]
    assert torch.equal(mask, padded != 99)
    assert Ragged.from_padded(padded, mask.long()).tolist() == rows


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves_bit_for_bit(dtype):
    ragged = Ragged.from_lengths(random_tensor(dtype, (6, 2)), [1, 0, 3, 2])
    rows = rows_of(ragged)
    assert rows_of(Ragged.concat([ragged[[3, 0]], ragged[1:]])) == [rows[3], rows[0], *rows[1:]]
    assert rows_of(Ragged.from_padded(*ragged.to_padded(side="left"))) == rows


@pytest.mark.parametrize("longest", [2, 40, 600])
@pytest.mark.parametrize("step", [1, 2])
def test_many_rows_short_and_long(longest, step):
    random = np.random.default_rng(0)
    lengths = random.integers(0, longest, 3000)
    lengths[::100] *= 20
    ragged = Ragged.from_lengths(torch.arange(lengths.sum() * step)[::step], lengths)
    order = random.integers(0, 3000, 4000)
    order[:3] = 2999  # the last row, from which a wide read would run over the end
    assert torch.equal(ragged[order].values, torch.cat([ragged[row] for row in order]))


def test_lazy_conjugates_move_by_value():
    values = torch.tensor([1 + 2j, 3j], dtype=torch.complex128).conj()
    assert Ragged(values, [0, 1, 2])[[1, 0]].tolist() == [[-3j], [1 - 2j]]


def test_gradients_flow_through_every_operation():
    def moved(values):
        ragged = Ragged.from_lengths(values, [2, 0, 3])
        joined = Ragged.concat(ragged[[2, 0, 2]].split([1, 2])[::-1]).join(ragged[:, 1:])
        return Ragged.from_padded(*Ragged.from_list(list(joined)).to_padded(side="left")).values

    values = torch.arange(10.0, dtype=torch.float64).view(5, 2).requires_grad_()
    assert moved(values).requires_grad
    assert torch.autograd.gradcheck(moved, values)


def test_offsets_belong_to_the_ragged():
    offsets = np.array([0, 1, 3])
    ragged = Ragged(torch.arange(3), offsets)
    offsets[1] = 2
    assert ragged.tolist() == [[0], [1, 2]]
    with pytest.raises(ValueError, match="read-only"):
        ragged.offsets[1] = 2


def test_equality_sees_boundaries_and_dtype():
    forms = [[[1, 2], [3]], [[1], [2, 3]], [[[1, 2]], [[3]]], [[[1], [2]], [[3]]], [[1.0, 2.0], [3.0]]]
    for one in range(len(forms)):
        for other in range(len(forms)):
            assert Ragged.from_list(forms[one]).equals(Ragged.from_list(forms[other])) == (one == other)


FLAT, NESTED = Ragged.from_list([[1, 2], [3]]), Ragged.from_list([[[1], [2]], [[3]]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Ragged(torch.ones(3), [0, 2]), r"rise from 0 to 3, not \[0, 2\]"),
        (lambda: Ragged(torch.ones(3), [0, 4, 3]), "rise from 0 to 3"),
        (lambda: Ragged(torch.ones(3), []), "rise from 0 to 3"),
        (lambda: Ragged(torch.ones(3), [0.0, 3.0]), "integers"),
        (lambda: Ragged(torch.tensor(1), [0]), "at least one dimension"),
        (lambda: Ragged(torch.ones(2).to_sparse(), [0, 2]), "dense"),
        (lambda: Ragged.from_lengths(torch.ones(3), [4, -1]), "negative"),
        (lambda: Ragged.from_lengths(torch.ones(3), [2**62] * 4 + [3]), "add up to 3"),
        (lambda: Ragged.from_list([1, 2]), "a row must be"),
        (lambda: Ragged.from_list([["a"]]), "must hold numbers"),
        (lambda: Ragged.from_list([torch.ones(1), torch.ones(1).long()]), "float32 with int64"),
        (lambda: Ragged.from_list([torch.ones(1, 2), torch.ones(1, 3)]), r"float32\[2\] with float32\[3\]"),
        (lambda: Ragged.from_padded(torch.ones(2, 3), torch.ones(2, 2)), "does not fit"),
        (lambda: Ragged.concat([FLAT, NESTED]), "lists of sequences"),
        (lambda: FLAT.join(FLAT[:1]), r"as many rows, not \[2, 1\]"),
        (lambda: FLAT.with_values(torch.ones(2)), "hold 3 values, not 2"),
        (lambda: FLAT.to_padded(length=1), "at least 2, not 1"),
        (lambda: FLAT.to_padded(side="both"), "'both'"),
        (lambda: FLAT.to(torch.uint8).to_padded(value=300), "300"),
        (lambda: FLAT.to_padded(value=0.5), "0.5"),
        (lambda: NESTED.to_padded(), "use .sequences"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_sums_and_means_by_row():
    rows = Ragged.from_list([[1, 2], [], [4]])
    assert rows.sum().tolist() == [3, 0, 4] and rows.mean().tolist() == [1.5, 0, 4]
    assert rows.to(torch.bool).sum().tolist() == [2, 0, 1]
    assert rows.with_values(torch.ones(3, 2)).sum().tolist() == [[2, 2], [0, 0], [1, 1]]
    assert Ragged.from_list([[[1, 2], [3]], [[4]]]).sum().tolist() == [6, 4]
    assert rows[:0].mean().shape == (0,)


def test_a_rows_mean_has_a_gradient_and_keeps_its_nan_to_itself():
    values = torch.tensor([1.0, 2, torch.nan], requires_grad=True)
    means = Ragged.from_lengths(values, [2, 1]).mean()
    means[0].backward()
    assert means[0] == 1.5 and means[1].isnan() and values.grad.tolist() == [0.5, 0.5, 0]


def test_a_long_row_adds_up_in_half_precision():
    ones = Ragged.from_lengths(torch.ones(1024, dtype=torch.bfloat16), [1024])
    assert ones.sum().dtype == ones.mean().dtype == torch.bfloat16
    assert (ones.sum().item(), ones.mean().item()) == (1024, 1)


def test_a_concat_into_pooled_memory_is_whole_and_its_own():
    values = torch.arange(3 << 20)
    rows = Ragged.from_lengths(values, [1 << 20] * 3)
    joined = Ragged.concat(rows.split([1, 2]))
    assert joined.equals(rows)
    joined.values.zero_()
    assert values[-1] == len(values) - 1
