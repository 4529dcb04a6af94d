from math import inf, log

import pytest
import torch

from qdsl.evaluation import scores


def test_divergence_is_from_the_original_and_ignores_tokens_that_it_rules_out():
    original, other = torch.tensor([[0.5, 0.5, 0]]).log(), torch.tensor([[0.75, 0.25, 0]]).log() + 3
    assert scores.divergence(original, other).item() == pytest.approx(log(2 / 3) / 2 + log(2) / 2, abs=1e-6)


def test_perplexity_weighs_tokens_and_not_windows():
    assert scores.perplexity_of([torch.zeros(3), torch.tensor([log(16)])]) == pytest.approx(2)


def test_snr_adds_energies_before_dividing():
    weight = torch.tensor([6.0, 8.0])
    noisy, exact = scores.energies(weight, torch.tensor([6.0, 9.0])), scores.energies(weight, weight)
    assert scores.snr_db([noisy]) == pytest.approx(20)
    assert scores.snr_db([exact]) == inf
    assert scores.snr_db([noisy, *[exact] * 9]) == pytest.approx(30)
