import csv
import io
import random

import pytest

from tests.data.written import rows_of, write
from topk_train.data.reading.streams import read_chunks
from topk_train.errors import UserError

ROWS = [("green, leaf", ["tea", "hot"]), ("pen", ["ink"])]


@pytest.mark.parametrize(
    "content",
    [
        'text,labels\n"green, leaf",tea|hot\npen,ink\n',
        "Labels ; TEXT\ntea,hot;green, leaf\nink;pen\n",
        "sep=;\ntext;tags\ngreen, leaf;tea|hot\npen;ink\n",
        "text\tlabels\ngreen, leaf\ttea; hot\n\t\npen\tink\n",
        'Export of May,,\n\n,text,labels\n0, "green, leaf" ,tea|hot\n,,\n1,pen,ink,\n',
        'text,labels,,\n"green, leaf",tea|hot\n"text", labels\npen,ink,,,,\n',
        '"text"\t"labels"\n"1"\t"green, leaf"\t"tea|hot"\n"2"\t"pen"\t"ink"\n',
        'sep=§\ntext§labels§price\n"green, leaf"§tea|hot§"£1§2"\npen§ink§£3\n',
        'text,labels\n"green, leaf","[\'tea\', \'hot\']"\ntext,labels\npen,"[""ink""]"\n',
        "text,labels\n\"green, leaf\",['tea' 'hot']\npen,['ink']\n",
        '```csv\ntext,labels\n"green, leaf","tea,hot,tea,"\npen,ink\n```\n',
        'content,labels,title\nleaf,tea|hot,"green,"\n,ink,pen\n',
        'Anfrage,category\n"green, leaf","[""tea"",""hot""]"\npen,ink\n',
    ],
)
def test_the_ways_people_write_a_table_give_the_same_rows(tmp_path, content):
    assert rows_of(write(tmp_path, content)) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, delimiter):
    rng = random.Random(0)
    texts = ["<" + "".join(rng.choices('a ,;\t\n"\\', k=rng.randrange(8))) + ">" for _ in range(300)]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("text", "label"), *((text, "x") for text in texts)])
    assert [text for text, _ in rows_of(write(tmp_path, content.getvalue()))] == texts


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    path = write(tmp_path, 'label\ttext\na\t"open\nb\t"Hi" she said\nc\t5" nail\n')
    assert rows_of(path) == [('"open', ["a"]), ('"Hi" she said', ["b"]), ('5" nail', ["c"])]


def test_a_singular_label_column_is_split_only_on_request(tmp_path, caplog):
    path = write(tmp_path, 'text,label\nrake,"Home, Garden"\n')
    assert rows_of(path) == [("rake", ["Home, Garden"])]
    assert "set label_separator=','" in caplog.text
    assert rows_of(path, label_separator=",") == [("rake", ["Home", "Garden"])]
    path = write(tmp_path, 'text,labels\nrake,"Home, Garden"\n')
    assert rows_of(path, label_separator="none") == [("rake", ["Home, Garden"])]
    assert rows_of(path, label_separator="space") == [("rake", ["Home,", "Garden"])]


def test_options_name_the_columns(tmp_path):
    path = write(tmp_path, "nr,Frage,Antwort,Fach\n007,green,leaf,tea\n", "rows.csv")
    assert rows_of(path, text_columns="Frage,Antwort", label_column="fach") == [("green leaf", ["tea"])]
    headerless = write(tmp_path, "tea\tgreen leaf\nink\tpen\n")
    assert rows_of(headerless, column_names="label,text") == [("green leaf", ["tea"]), ("pen", ["ink"])]


def test_queries_need_no_labels_and_keep_ids_and_empty_rows(tmp_path):
    (chunk,) = read_chunks(write(tmp_path, "id,query\n007,tea\n8,\n", "q.csv"), need_labels=False)
    assert (chunk.ids, chunk.inputs) == (["007", "8"], ["tea", ""])
    path = write(tmp_path, 'text\ntea, hot\n\n"ink, black"\n', "q.csv")
    assert [text for text, _ in rows_of(path, need_labels=False)] == ["tea, hot", "", "ink, black"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,labels\n"a\nb",x\ngreen, leaf,tea\n', "line 4: the row has 3 cells, but there are 2 columns"),
        ('text,labels\na,x\n"green,tea\nb,y\n', "line 3: cannot split the row"),
        ("text,labels\na\n", "line 2: the row has 1 cells"),
        ("text,tag,topic\na,x,y\n", "'tag' or 'topic' could hold the labels"),
        ("text,text,labels\na,b,x\n", "2 columns are called 'text'"),
        ("text,kind\na,x\n", "no labels were found; the columns are 'text', 'kind'"),
        ("text,labels\na,\n", "every row's labels are empty"),
        ("tea,green leaf\n", "column_names=labels,text"),
    ],
)
def test_a_faulty_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(write(tmp_path, content, "rows.csv"))
