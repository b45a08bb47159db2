import pytest

from tests.data.written import SAMPLES, write
from topk_train.data.files import load_files
from topk_train.errors import UserError


def table(tmp_path, keys):
    return write(tmp_path, "text,label,key\n" + "".join(f"row {row},x,{key}\n" for row, key in enumerate(keys)))


def numbers(split):
    return [int(text.split()[1]) for text in split.texts]


@pytest.mark.parametrize(
    ("num_rows", "options", "expected"), [(2, {}, 1), (200, {}, 10), (200, {"val_max_rows": 4}, 4)]
)
def test_validation_takes_a_capped_share_and_loses_no_row(tmp_path, num_rows, options, expected):
    dataset = load_files(table(tmp_path, range(num_rows)), **options)
    assert len(dataset.val) == expected
    assert sorted(numbers(dataset.train) + numbers(dataset.val)) == list(range(num_rows))
    assert str(numbers(dataset.val)[0]) not in dataset.featurizer.vocabulary


def test_only_the_split_seed_moves_the_split(tmp_path):
    path = table(tmp_path, range(200))
    first, second, moved = (
        numbers(load_files(path, cache=False, **seeds).val) for seeds in ({}, {"seed": 1}, {"split_seed": 1})
    )
    assert first == second != moved


def test_a_val_file_is_whole_unless_capped(tmp_path):
    path = table(tmp_path, range(30))
    assert len(load_files(path, path, val_max_rows=5).val) == 30
    assert len(load_files(path, path, val_file_max_rows=5).val) == 5


@pytest.mark.parametrize("split_seed", range(3))
def test_a_group_stays_on_one_side(tmp_path, split_seed):
    keys = ["big" if row % 2 else f"user {row % 40}".upper() if row < 100 else f"user {row % 40}" for row in range(200)]
    dataset = load_files(table(tmp_path, keys), group_column="key", split_seed=split_seed)
    train, val = ({keys[row].lower() for row in numbers(split)} for split in (dataset.train, dataset.val))
    assert (len(dataset.train), len(dataset.val), len(val)) == (190, 10, 2)
    assert train.isdisjoint(val)


@pytest.mark.parametrize(
    "keys",
    [
        ["10", "9", "9.5", "10", "2"],
        ["2024-03-01T01:00+01:00", "2024-02-01", "2024/02/29", "2024-03-01", "2023-12-31 23:59:59"],
    ],
)
def test_the_latest_rows_validate_and_equal_times_stay_together(tmp_path, keys):
    assert numbers(load_files(table(tmp_path, keys), time_column="key").val) == [0, 3]


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (["2024-01-01", "01/02/2024"], {"time_column": "key"}, "row 1: '01/02/2024' in time_column 'key' is no time"),
        (["2024-01-01", "17"], {"time_column": "key"}, "mixes dates and numbers"),
        (["a", "a"], {"group_column": "key"}, "every labelled row has the same 'key'"),
        (["a", "b"], {"group_column": "user"}, "there is no column 'user'"),
        (["a", "b"], {"group_column": "key", "val": SAMPLES / "kitchen.csv"}, "cannot go with a val file"),
    ],
)
def test_a_column_that_cannot_split_is_refused(tmp_path, keys, options, message):
    with pytest.raises(UserError, match=message):
        load_files(table(tmp_path, keys), **options)
