import math

import numpy as np
import pytest
import torch
from scipy import stats

from tailrace import Sampling
from tailrace.engines.local.sampler import sample, uniform

PROBABILITIES = np.array([0.05, 0.3, 0.02, 0.2, 0.12, 0.0, 0.25, 0.06])
LOGITS = torch.tensor(PROBABILITIES).log().float() + 3
ALL = [0, 1, 2, 3, 4, 6, 7]
KEPT = {
    Sampling(): ALL,
    Sampling(temperature=0.6): ALL,
    Sampling(temperature=3, top_k=1000): ALL,
    Sampling(top_k=3): [1, 3, 6],
    Sampling(top_p=0.8): [1, 3, 4, 6],
    Sampling(top_k=4, top_p=0.8): [1, 3, 6],  # top-p is a share of what top-k left
    Sampling(temperature=0.5, top_p=0.7): [1, 6],
}


def test_a_mixed_batch_fits_each_softmax():
    draws, samplings = 5000, list(KEPT)
    rows = draws * len(samplings)
    uniforms = [uniform(*divmod(row, 100)) for row in range(rows)]
    tokens, logprobs = map(np.array, sample(LOGITS.expand(rows, -1), samplings * draws, uniforms))
    for index, (sampling, kept) in enumerate(KEPT.items()):
        ours = slice(index, None, len(samplings))
        weights = PROBABILITIES ** (1 / sampling.temperature)
        counts = np.bincount(tokens[ours], minlength=len(weights))
        assert np.flatnonzero(counts).tolist() == kept
        assert stats.chisquare(counts[kept], draws * weights[kept] / weights[kept].sum()).pvalue > 1e-3
        assert logprobs[ours] == pytest.approx(np.log(weights[tokens[ours]] / weights.sum()), abs=1e-5)


def test_logprobs_are_after_temperature_and_unscaled_when_greedy():
    tokens, logprobs = sample(
        torch.tensor([[0.0, 1.0]] * 2), [Sampling(temperature=0.5), Sampling(temperature=0)], [0.9, 0.0]
    )
    assert tokens == [1, 1]
    assert logprobs == pytest.approx([-0.1269, -0.3133], abs=1e-4)


@pytest.mark.parametrize(
    "sampling", [Sampling(temperature=1e-300), Sampling(top_p=1e-300), Sampling(top_k=1)]
)
def test_extremes_give_the_best_token(sampling):
    tokens, logprobs = sample(LOGITS.expand(2, -1), [sampling] * 2, [0.0, 1 - 2**-53])
    assert tokens == [1, 1]
    assert all(map(math.isfinite, logprobs))


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0), Sampling(top_p=0.5)])
@pytest.mark.parametrize("logits", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]])
def test_broken_logits_give_nan(sampling, logits):
    assert math.isnan(sample(torch.tensor([logits]), [sampling], [0.1])[1][0])


def test_neighbouring_seeds_and_positions_are_unrelated():
    numbers = np.array([[uniform(seed, position) for position in range(100)] for seed in range(100)])
    assert len(np.unique(numbers)) == numbers.size
    for axis in numbers, numbers.T:
        assert abs(np.corrcoef(axis[1:].ravel(), axis[:-1].ravel())[0, 1]) < 0.04
