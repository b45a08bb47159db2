import pytest
import torch

from topk_train.errors import UserError
from topk_train.kernels import runtime


@pytest.mark.parametrize(
    ("choice", "dtype", "expected"),
    [
        ("auto", torch.float32, "numba"),
        ("auto", torch.float16, "torch"),
        ("numba", torch.bfloat16, "numba"),
        ("torch", torch.float32, "torch"),
        ("triton", torch.bfloat16, "triton"),
        ("triton", torch.float64, "torch"),
    ],
)
def test_torch_handles_what_the_chosen_kernels_cannot(choice, dtype, expected):
    tensor = torch.ones(1, dtype=dtype)
    with runtime.using_kernels(choice):
        assert runtime.backend(tensor) == expected
        with runtime.torch_twins():
            assert runtime.backend(tensor) == "torch"
    assert runtime.backend(torch.ones(1)) == "numba"


@pytest.mark.parametrize(("choice", "device"), [("numba", "cuda"), ("triton", "cpu")])
def test_kernels_for_another_device_are_refused(choice, device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match=f"trainer.kernels={choice} .*auto"):
        runtime.check_kernels(choice, torch.device(device))
