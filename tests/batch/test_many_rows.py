"""Many rows move by another path than a few."""

import numpy as np
import pytest
import torch

from tailrace import Batch, Ragged


@pytest.mark.parametrize("longest", [0, 1, 40])
@pytest.mark.parametrize("trailing", [(), (3,)])
def test_take_and_trim_match_the_rows_one_by_one(longest, trailing):
    random = np.random.default_rng(0)
    lengths = np.append(random.integers(0, longest + 1, 300), 5)
    values = torch.from_numpy(random.random((lengths.sum(), *trailing))).bfloat16()
    ragged = Ragged.from_lengths(values, lengths)[1:]
    rows = ragged.tolist()
    for indices in (random.permutation(300), random.integers(0, 299, 900)[::2], np.full(100, 299)):
        assert ragged.take(indices).tolist() == [rows[index] for index in indices]
    assert ragged[:, 1:-2].tolist() == [row[1:-2] for row in rows]
    assert ragged[:, 50:].tolist() == [[]] * 300


def test_cells_are_taken_in_order():
    rows = np.random.default_rng(0).permutation(5000)
    assert Batch({"cells": [[row] for row in range(5000)]})[rows]["cells"] == rows[:, None].tolist()
