import math

import numpy as np
import pytest
import torch

from tailrace import Batch, InputError, Ragged
from tailrace.training import gae, policy_loss


def rows(*values):
    return Ragged.from_list(values, dtype=torch.float64)


def logs(*values):
    return rows(*values).with_values(rows(*values).values.log())


BATCH = Batch(
    {
        "logprobs": logs([0.2, 0.2], [0.2, 0.2]),
        "advantages": rows([1, 1], [-1, -1]),
        "weights": rows([0.25, 0.25], [0.25, 0.25]),
    }
)
NEW = logs([0.4, 0.1], [0.4, 0.1])  # ratios of 2 and 1/2


def run(new=NEW, batch=BATCH, **options):
    new = new.with_values(new.values.clone().requires_grad_())
    loss, metrics = policy_loss(new, batch, metrics=True, **options)
    loss.backward()
    return loss.item(), new.values.grad.tolist(), {name: value.item() for name, value in metrics.items()}


def test_each_side_is_clipped_only_where_that_lowers_the_objective():
    loss, gradient, metrics = run(clip=(0.7, 1.28))
    assert loss == pytest.approx((-1.28 - 0.5 + 2 + 0.7) / 4)
    assert gradient == pytest.approx([0, -0.5 / 4, 2 / 4, 0])
    assert metrics == pytest.approx({"clip_share": 0.5, "approx_kl": 0})
    assert run(clip=None)[1] == pytest.approx([-2 / 4, -0.5 / 4, 2 / 4, 0.5 / 4])


@pytest.mark.parametrize("kind", ["raw", "processed"])
def test_a_ratio_to_another_kind_of_logprobs_is_warned_of(kind, recwarn):
    batch = BATCH.with_info(logprobs=kind)
    run(batch=batch.with_columns(old_logprobs=NEW))
    run(batch=batch.with_info(logprobs="after_temperature"))
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{kind} logprobs is biased: add `old_logprobs`"):
        run(batch=batch)


def test_a_sequence_has_one_ratio():
    assert run(ratio="sequence")[1] == pytest.approx([-0.25, -0.25, 0.25, 0.25])


def test_the_correction_is_capped_and_has_no_gradient_of_its_own():
    assert run(correction=1.5)[1] == pytest.approx([-1.5 / 4, -0.5 / 4, 1.5 / 4, 0.5 / 4])


def test_an_advantage_for_each_row():
    assert run(batch=BATCH.with_columns(advantages=torch.tensor([1.0, -1.0]))) == run()


@pytest.mark.parametrize("filler", [math.nan, -math.inf, math.inf])
@pytest.mark.parametrize("options", [{}, {"ratio": "sequence"}, {"kl": 0.1, "correction": 2}])
@pytest.mark.parametrize("by", ["weights", "response_mask"])
def test_a_masked_token_counts_for_nothing(filler, options, by):
    batch = BATCH.with_columns(old_logprobs=logs([0.3, 0.1], [0.3, 0.3]), ref_logprobs=BATCH["logprobs"])
    more = rows([filler], [filler])
    longer = Batch({name: column.join(more) for name, column in batch.items()})
    longer = longer.with_columns({by: rows([0.25, 0.25, 0], [0.25, 0.25, 0])})
    loss, gradient, metrics = run(NEW, batch, **options)
    assert run(NEW.join(more), longer, **options) == (
        pytest.approx(loss),
        [*gradient[:2], 0, *gradient[2:], 0],
        pytest.approx(metrics),
    )


def test_gae_by_its_recurrence():
    random, lengths = np.random.default_rng(0), [0, 1, 37, 5, 2]
    mask = Ragged.from_lengths(np.r_[random.random(43) < 0.7, False, False], lengths)
    rewards, values = (mask.with_values(np.where(mask.values, random.normal(size=45), np.nan)) for _ in "rv")
    found = gae(rewards, values, mask, gamma=0.9, lam=0.8)
    for row, length in enumerate(lengths):
        expected, advantage, later = torch.zeros(length, dtype=torch.float64), 0, 0
        for step in mask[row].nonzero()[:, 0].flip(0):
            advantage = rewards[row][step] + 0.9 * later - values[row][step] + 0.72 * advantage
            expected[step], later = advantage, values[row][step]
        torch.testing.assert_close(found["advantages"][row], expected)
        torch.testing.assert_close(found["returns"][row], expected + values[row].nan_to_num())


def test_a_rows_reward_comes_at_its_last_unmasked_token():
    mask = Ragged.from_list([[1, 1, 0], [0], [1]])
    found = gae(torch.tensor([4.0, 5, 6]), mask.with_values(torch.zeros(5)), mask, gamma=0.5, lam=1)
    assert found["returns"].tolist() == [[2, 4, 0], [0], [6]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: policy_loss(NEW, BATCH, clip=0.2), "two bounds"),
        (lambda: policy_loss(NEW, BATCH, clip=(0.2, 0.28)), "upper bound must be .* at least 1"),
        (lambda: policy_loss(NEW, BATCH, ratio="row"), "one of token, sequence"),
        (lambda: policy_loss(NEW, BATCH, kl=0.1), "needs the column 'ref_logprobs'"),
        (lambda: policy_loss(NEW, BATCH.drop("weights")), "call prepare first"),
        (lambda: policy_loss(rows([0], [0, 0, 0]), BATCH), "'weights' must have the rows and lengths"),
        (lambda: policy_loss(NEW.values, BATCH), "logprobs must be a Ragged"),
        (lambda: gae(NEW, NEW[:1], NEW.to(torch.bool)), "values must have the rows and lengths"),
        (lambda: gae(torch.ones(3), NEW, NEW.to(torch.bool)), "3 rewards"),
        (lambda: gae(NEW, NEW, NEW.to(torch.bool), lam=2), "lam must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
