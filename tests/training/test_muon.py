import copy

import pytest
import torch

from topk_train.training.muon import Muon, orthogonalized


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_the_update_keeps_directions_and_evens_their_lengths(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = left.T @ orthogonalized(left * torch.logspace(2, 0.5, 8) @ right) @ right.T
    assert torch.allclose(result, result.diag().diag(), atol=1e-4)
    assert 0.6 < result.diag().min() <= result.diag().max() < 1.25


def test_vectors_follow_adam_at_their_own_scheduled_rate():
    torch.manual_seed(0)
    ours, theirs = (torch.ones(5, requires_grad=True) for _ in range(2))
    optimizers = [Muon([ours], lr=0.5, vector_lr=0.01, weight_decay=0.1), torch.optim.Adam([theirs], lr=0.01)]
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
    assert torch.allclose(ours, theirs)


def test_filters_move_against_the_nesterov_direction_and_decay():
    torch.manual_seed(0)
    weight = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last).requires_grad_()
    start, optimizer = weight.detach().clone(), Muon([weight], lr=0.1, vector_lr=0, momentum=0.5, weight_decay=2)
    first, second = torch.randn(2, 4, 12)
    for gradient in (first, second):
        weight.grad = gradient.view(4, 3, 2, 2)
        optimizer.step()
    expected = 0.8 * (0.8 * start.flatten(1) - 0.1 * orthogonalized(first)) - 0.1 * orthogonalized(6 * second + first)
    assert torch.allclose(weight.flatten(1), expected, atol=1e-5)


def test_a_restored_optimizer_takes_the_same_steps():
    def step(network, optimizer):
        optimizer.zero_grad()
        network(torch.eye(3)).square().sum().backward()
        optimizer.step()

    network = torch.nn.Linear(3, 4)
    optimizer = Muon(network.parameters(), lr=0.1, vector_lr=0.01)
    step(network, optimizer)
    twin = copy.deepcopy(network)
    restored = Muon(twin.parameters(), lr=0.1, vector_lr=0.01)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(network, optimizer)
    step(twin, restored)
    assert torch.equal(network.weight, twin.weight) and torch.equal(network.bias, twin.bias)
    assert all(torch.is_tensor(value) for state in optimizer.state.values() for value in state.values())
