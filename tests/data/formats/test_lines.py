import pytest

from tests.data.written import rows_of, write
from topk_train.errors import UserError


def test_fasttext_labels_may_stand_anywhere(tmp_path):
    path = write(tmp_path, "__label__tea green __label__hot leaf\n\nno label\npen\t__label__ink\n")
    assert rows_of(path) == [("green leaf", ["tea", "hot"]), ("no label", []), ("pen", ["ink"])]
    assert rows_of(write(tmp_path, "#tea green leaf\n"), label_prefix="#") == [("green leaf", ["tea"])]


@pytest.mark.parametrize("format", ["auto", "fasttext"])
def test_a_file_without_prefixes_is_refused(tmp_path, format):
    with pytest.raises(UserError, match="no labels were found: expected labels with the prefix __label__"):
        rows_of(write(tmp_path, "tea green leaf\n"), format=format)


def test_comma_joined_labels_follow_the_format(tmp_path):
    path = write(tmp_path, "__label__tea,hot green leaf\n__label__tea,cold iced leaf\n")
    assert [labels for _, labels in rows_of(path)] == [["tea,hot"], ["tea,cold"]]
    assert rows_of(path, label_separator=",")[0][1] == ["tea", "hot"]


def test_a_quoted_prefix_gets_a_warning(tmp_path, caplog):
    assert rows_of(write(tmp_path, '__label__ink pen\n"__label__tea green, leaf"\n'))[1][1] == []
    assert "line 2: a __label__ is read as text" in caplog.text


def test_pecos_text(tmp_path):
    path = write(tmp_path, "2,6\tgreen leaf\n1::0.5,3::2.0\tpen\n\tno label\n")
    assert rows_of(path) == [("green leaf", ["2", "6"]), ("pen", ["1", "3"]), ("no label", [])]
    with pytest.raises(UserError, match="line 2: expected label numbers"):
        rows_of(write(tmp_path, "2,6\tgreen\nleaf\n1\tpen\n"))
