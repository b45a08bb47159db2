import pytest
import torch

from topk_train.errors import UserError
from topk_train.theory import MatrixLoss, abstain_matrix

MATRIX = abstain_matrix(4, cost=0.3)


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(3, 5, 4, generator=generator, dtype=torch.float64, requires_grad=True)
    return scores, torch.randint(4, (3, 5), generator=generator)


def test_value_and_gradient(batch):
    scores, target = batch
    loss = MatrixLoss(torch.tensor(MATRIX), reduction="none")
    expected = torch.tensor(loss.surrogate.loss(scores.detach())).gather(-1, target[..., None])[..., 0]

    torch.testing.assert_close(loss(scores, target), expected)
    torch.testing.assert_close(MatrixLoss(MATRIX, reduction="sum")(scores, target), expected.sum())
    assert torch.autograd.gradcheck(lambda scores: loss(scores, target), scores)


def test_half_precision_scores_are_summed_in_float32(batch):
    scores, target = batch[0].bfloat16(), batch[1]
    loss = MatrixLoss(MATRIX).half()
    with torch.inference_mode():
        expected = loss(scores.float(), target)
    with torch.autocast("cpu"):
        value = loss(scores, target)
    value.backward()

    assert value.dtype == torch.float32 and value == expected


def test_trains_a_classifier_that_abstains_where_bayes_does():
    torch.manual_seed(0)
    centres = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]) * 1.2
    labels = torch.randint(4, (10_000,))
    inputs = centres[labels] + torch.randn(10_000, 2)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    loss, optimiser = MatrixLoss(MATRIX), torch.optim.Adam(model.parameters(), lr=0.01)
    for rows in torch.randint(8_000, (400, 512)):
        optimiser.zero_grad()
        loss(model(inputs[rows]), labels[rows]).backward()
        optimiser.step()

    held_out = inputs[8_000:]
    costs = (held_out @ centres.T).softmax(dim=1) @ torch.tensor(MATRIX).float().T
    reports = loss.link(model(held_out))
    bayes = costs.min(dim=1).values.mean()

    assert costs.gather(1, reports[:, None]).mean() - bayes < 0.005
    assert costs[:, :4].min(dim=1).values.mean() - bayes > 0.03, "never abstaining must be clearly worse"
    assert ((reports == 4) == (costs.argmin(dim=1) == 4)).float().mean() > 0.9


@pytest.mark.parametrize(
    ("shape", "target", "message"),
    [((1, 5), [0], "must have shape"), ((1, 4), [4], "from 0 to 3"), ((1, 4), [1.5], "integer")],
)
def test_bad_batch_is_refused(shape, target, message):
    with pytest.raises(UserError, match=message):
        MatrixLoss(MATRIX)(torch.zeros(shape), torch.tensor(target))
