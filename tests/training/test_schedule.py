import numpy as np
import pytest

from topk_train.training.schedule import Schedule


def test_each_epoch_sees_every_row_once_in_a_new_order():
    schedule = Schedule(rows=23, batch_size=4, max_epochs=2, accumulate=2)
    epochs = [
        np.concatenate([rows for step in steps for rows in schedule.batches(step)]) for steps in (range(3), range(3, 6))
    ]
    assert schedule.total_steps == 6 and epochs[0].tolist() != epochs[1].tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(23))


def test_validations_fall_on_the_interval_and_on_the_last_step():
    schedule = Schedule(rows=100, batch_size=10, max_epochs=2.5)
    assert [schedule.next_validation(step) for step in (0, 9, 10, 20, 24)] == [10, 10, 20, 25, 25]


@pytest.mark.parametrize(("decay", "halfway"), [("linear", 0.5), ("cosine", 0.5), ("constant", 1.0)])
def test_the_rate_warms_up_and_decays(decay, halfway):
    schedule = Schedule(rows=100, batch_size=1, max_epochs=1, decay=decay, warmup=0.2)
    assert [schedule.rate_factor(step) for step in (0, 20, 60)] == pytest.approx([1 / 21, 1, halfway])
