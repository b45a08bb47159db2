import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from topk_train.cli.arguments import parse
from topk_train.errors import UserError


def value_for_hydra(*arguments):
    return OverridesParser.create().parse_overrides(parse(list(arguments)).overrides)[0].value()


@pytest.mark.parametrize(
    "path", ["export (1).csv", "a,b.csv", "données.csv", "dt=2024/x", "it's.csv", "C:\\rows\\", "part-*.gz", "2024"]
)
def test_ordinary_paths_reach_hydra_unchanged(path):
    assert value_for_hydra(f"data.train={path}") == path


def test_lists_counts_and_null_keep_their_meaning():
    assert value_for_hydra("data.train=[a (1).csv, b.csv]") == ["a (1).csv", "b.csv"]
    assert value_for_hydra("data.num_labels=1_000") == 1000
    assert value_for_hydra("resume=None") is None
    assert [item.text for item in value_for_hydra("data.train=a.csv,b.csv", "-m").list] == ["a.csv", "b.csv"]


def test_flags_are_split_from_overrides_and_a_stray_word_is_refused():
    line = parse(["k=3", "predict", "--config-dir", "mine"])
    assert (line.command, line.flags, line.overrides) == ("predict", ["--config-dir", "mine"], ["k=3"])
    with pytest.raises(UserError, match="'trian' is neither a command"):
        parse(["trian"])
