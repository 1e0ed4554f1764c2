"""The examples in docstrings run, and print what they show."""

import doctest
import importlib

import pytest


@pytest.mark.parametrize("name", ["batch.batch", "batch.ragged", "balance.planner"])
def test_the_examples_run(name):
    failed, tried = doctest.testmod(importlib.import_module(f"tailrace.{name}"))
    assert tried and not failed
