"""Names that a message cannot hold as they are."""

import pytest

import tailrace as tr

pytestmark = pytest.mark.slow


def test_a_subclass_of_str_names_a_model(tiny_model):
    class Name(str):
        pass

    with tr.Rollout([tr.engines.Local(Name(tiny_model))]) as rollout:
        assert len(rollout.generate([[0, 5]])) == 1


def test_a_command_that_cannot_be_sent_is_an_error():
    with pytest.raises(tr.EngineError, match="cannot be sent"), tr.Rollout([tr.engines.Local("\udc80")]):
        pass
