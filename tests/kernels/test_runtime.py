import numba
import torch

from topk_train.kernels import runtime


def test_thread_counts_are_restored_and_later_kernels_follow_torch_again():
    most = numba.config.NUMBA_NUM_THREADS
    with runtime.restored_threads():
        numba.set_num_threads(most)
        torch.set_num_threads(3)
        with runtime.restored_threads():
            assert torch.get_num_threads() == 3
            torch.set_num_threads(1)
            runtime._follow_torch_threads()
            assert numba.get_num_threads() == 1
        assert (torch.get_num_threads(), numba.get_num_threads()) == (3, most)

        torch.set_num_threads(1)
        runtime._follow_torch_threads()
        assert numba.get_num_threads() == 1
