import pytest
import torch
from torch.testing import assert_close

from topk_train.kernels.clusters import score_clusters


@pytest.mark.parametrize("dim", [3, 16, 21])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_routed_scores_are_those_of_the_full_product(dim, dtype, kernels):
    torch.manual_seed(dim)
    hidden, weight = torch.randn(11, dim, dtype=dtype), torch.randn(72, dim, dtype=dtype)
    members = (
        torch.randperm(72).view(6, 12).masked_fill(torch.arange(12) >= torch.tensor([12, 1, 5, 8, 11, 2])[:, None], -1)
    )
    routes = torch.rand(11, 6).argsort(dim=1)[:, :3]
    ids = members[routes].flatten(1)
    expected = (hidden @ weight.T).gather(1, ids.clamp(min=0)).masked_fill(ids < 0, -torch.inf)
    assert_close(score_clusters(hidden, weight, members, routes), expected)
