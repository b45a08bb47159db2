import pytest
import torch

from topk_train.kernels import precision
from topk_train.kernels.precision import allows_tf32, float_blocks, round_stochastically, using_tf32
from topk_train.kernels.rows import RowGradient
from topk_train.training.table_optimizer import TableRule


def test_rounding_goes_to_a_neighbour_and_is_right_on_average():
    torch.manual_seed(0)
    values = torch.randn(1, 40) * 10.0 ** torch.arange(-20, 20)
    rounded = torch.stack([round_stochastically(values.expand(500, -1), torch.arange(500), seed) for seed in range(8)])
    gap = 2.0 ** (values.abs().log2().floor() - 7)
    errors = (rounded.float() - values) / gap
    assert errors.abs().max() < 1
    assert errors.mean(dim=(0, 1)).abs().max() < 4 * 0.5 / 4000**0.5


@pytest.mark.parametrize("axis", ["seed", "row", "column"])
def test_the_noise_of_neighbours_is_unrelated(axis):
    halfway = torch.full((128, 128), 1 + 2.0**-8)
    went_up = torch.stack([round_stochastically(halfway, torch.arange(128), seed) > 1 for seed in range(16)])
    changes = went_up.diff(dim=["seed", "row", "column"].index(axis))
    assert float(changes.float().mean()) == pytest.approx(0.5, abs=0.01)


def test_rounding_spares_what_is_exact_or_not_finite():
    gpu_nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    values = torch.tensor([0.0, -1.5, torch.inf, -torch.inf, gpu_nan]).expand(50, -1).contiguous()
    values[:, -1] = gpu_nan
    torch.testing.assert_close(round_stochastically(values, torch.arange(50), 3).float(), values, equal_nan=True)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_steps_far_under_the_spacing_of_bfloat16_add_up(name, kernels):
    ids = torch.arange(30)
    gradient = RowGradient(ids, ids * 0, torch.ones(30), torch.ones(1, 70))

    def trained(dtype, seed=0):
        weight, rule = torch.ones(31, 70, dtype=dtype), TableRule(name, 5e-4, seed=seed)
        state = rule.new_state(weight)
        for step in range(40):
            rule.apply(weight, state, gradient, 1.0, step)
        return weight

    narrow, wide = trained(torch.bfloat16), trained(torch.float32)
    assert float(1 - narrow[:30].float().mean()) == pytest.approx(float(1 - wide[:30].mean()), rel=0.05)
    assert (narrow[30] == 1).all()
    assert torch.equal(narrow, trained(torch.bfloat16)) and not torch.equal(narrow, trained(torch.bfloat16, seed=1))


def test_blocks_cover_a_narrow_table_and_leave_a_wide_one_whole(monkeypatch):
    monkeypatch.setattr(precision, "BLOCK_ENTRIES", 6)
    table = torch.arange(15.0).view(5, 3)
    assert [block.data_ptr() for _, block in float_blocks(table)] == [table.data_ptr()]
    blocks = list(float_blocks(table.bfloat16()))
    assert len(blocks) == 3 and all(torch.equal(table[rows], block) for rows, block in blocks)


def test_tf32_is_set_for_both_of_torchs_interfaces_and_put_back():
    before = torch.backends.cuda.matmul.fp32_precision
    with using_tf32(True):
        assert allows_tf32() and torch.get_float32_matmul_precision() == "high"
    assert not allows_tf32() and torch.get_float32_matmul_precision() == "highest"
    assert torch.backends.cuda.matmul.fp32_precision == before
