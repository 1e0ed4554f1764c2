"""Rows for the store's tests."""

import time

import numpy as np
import torch

import tailrace as tr


def rows(count, start=0, *, length=None):
    """Row n has the id `rn`, and tokens that all equal n."""
    numbers = np.arange(start, start + count)
    lengths = numbers % 7 + 1 if length is None else np.broadcast_to(length, count)
    tokens = tr.Ragged.from_lengths(np.repeat(numbers, lengths), lengths)
    return tr.Batch({"tokens": tokens, "number": torch.tensor(numbers)}, ids=[f"r{n}" for n in numbers])


def every_kind():
    image = b"\x89PNG\n" * 100
    return tr.Batch(
        {
            "tokens": tr.Ragged.from_list([[1, 2], [], [3], [4, 5, 6]]),
            "pairs": tr.Ragged.from_list([[[1], [2, 3]], [], [[4]], [[], [5]]]),
            "states": tr.Ragged.from_lengths(torch.arange(20).view(5, 4).bfloat16(), [1, 1, 3, 0]),
            "reward": torch.tensor([0.5, float("nan"), -0.0, 1.0]),
            "nothing": torch.empty(4, 0),
            "text": ["a\nb", "é", "", "\ud800"],
            "cells": [
                None,
                {"image": image, "$shared": 1},
                [image, torch.ones(2), np.arange(3)],
                float("nan"),
            ],
        },
        ids=["a", "b", "", "é"],
    )


def task(store, name, partition="train"):
    return store.stats()["partitions"][partition]["tasks"][name]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
