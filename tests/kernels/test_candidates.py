import pytest
import torch

from topk_train.kernels.candidates import CandidateRule, find_candidates


def random_case(seed):
    """Scores of any scale and offset, with ties and masks, cut into tiles of any width."""
    generator = torch.Generator().manual_seed(seed)
    scale, shift, width = 10.0 ** (seed % 5 - 3), [0, 1000, -7][seed % 3], [700, 33, 5000, 256][seed % 4]
    scores = torch.randn(6, 5000, generator=generator)
    scores[0], scores[1], scores[2, :900] = scores[0].round(), scores[1].sort().values, -torch.inf
    scores = scores * scale + shift
    return scores, [(start, scores[:, start : start + width]) for start in range(0, 5000, width)]


@pytest.mark.parametrize("seed", range(20))
def test_every_score_over_the_floor_and_the_cut_is_kept(seed, kernels):
    scores, tiles = random_case(seed)
    found = find_candidates(tiles, CandidateRule(100, 5.0, 1.0))
    ordered = scores.double().sort(dim=1, descending=True).values
    floor = ((ordered.cumsum(dim=1) - 5) / torch.arange(1, 5001)).amax(dim=1).maximum(ordered[:, 0] - 1)
    for row in range(6):
        ids = found.ids[row][found.ids[row] >= 0]
        needed = (scores[row].double() > max(floor[row], found.cut[row])).nonzero()[:, 0]
        assert set(needed.tolist()) <= set(ids.tolist()) and (ids.diff() > 0).all()
        assert torch.equal(scores[row, ids], found.scores[row][found.ids[row] >= 0])
        assert found.cut[row] <= ordered[row, 99]


@pytest.mark.parametrize("seed", range(20))
def test_the_best_by_count_are_those_of_a_stable_sort(seed, kernels):
    scores, tiles = random_case(seed)
    count = 1 + 3 * seed
    expected = scores.sort(dim=1, descending=True, stable=True).indices[:, :count].sort(dim=1).values
    assert torch.equal(find_candidates(tiles, CandidateRule(count)).ids, expected)
