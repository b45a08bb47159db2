import json
import logging

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import RidgeClassifier

from tests.data.written import matrix, write
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.number_scale import NumberScale
from topk_train.data.files import ModelStart, load_files
from topk_train.data.in_memory import from_arrays, model_inputs
from topk_train.data.reading.streams import ReadOptions, read_chunks
from topk_train.errors import UserError

ROLES = {"text_columns": ["title"], "category_columns": ["shop"], "number_columns": ["price"]}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPK_TRAIN_DATA", str(tmp_path / "cache"))


def products(rows=40, seed=0):
    """Inputs, and labels with one digit for what each column says."""
    rng = np.random.default_rng(seed)
    topic, shop, size = rng.integers(3, size=rows), rng.integers(3, size=rows), rng.normal(size=rows)
    lacks_price = np.arange(rows) % 10 == 3
    frame = pd.DataFrame(
        {
            "title": [f"topic{each} word{rng.integers(20)}" for each in topic],
            "shop": np.array(["New York", "Köln", None])[shop],
            "price": np.where(lacks_price, np.nan, np.exp(4 * size + 14).round()),
        }
    )
    band = np.where(lacks_price, 2, abs(size) < 0.7)  # No monotone function of the price gives this.
    return frame, [f"{a}-{b}-{c}" for a, b, c in zip(topic, shop, band, strict=True)]


def saved(folder, frame, suffix="csv", name="rows"):
    path = folder / f"{name}.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    return path


def roles(dataset):
    return {option: names for option, names in dataset.featurizer.read_options.items() if option != "found"}


def features(featurizer, X):
    return matrix(featurizer.transform(model_inputs(featurizer, X)).bags, featurizer.num_features)


def test_each_kind_of_column_can_be_learnt_and_none_drowns_the_others():
    (X, y), (new_X, new_y) = products(1500), products(300, seed=1)
    featurizer = from_arrays(X, y).featurizer
    known, new = features(featurizer, X), features(featurizer, new_X)
    for digit in (0, 2, 4):
        model = RidgeClassifier(alpha=0.1).fit(known, [label[digit] for label in y])
        assert model.score(new, [label[digit] for label in new_y]) > 0.93
    lengths = np.linalg.norm(known, axis=1)
    assert lengths.min() > 0.8 and lengths.max() < 1.001


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("options", [ROLES, {"other_columns": "infer"}, {**ROLES, "text_columns": None}])
def test_files_and_frames_give_the_same_dataset_and_answers(tmp_path, suffix, options):
    X, y = products()
    path = saved(tmp_path, X.assign(label=y, id=range(len(y))), suffix)
    dataset, cached = (load_files(path, test=path, **options) for _ in range(2))
    assert (dataset.kind, roles(dataset), dataset.test.texts[0]) == ("sparse", ROLES, X.title[0])
    expected = matrix(dataset.test.features.bags, dataset.num_features)
    for table in (X, X[X.columns[::-1]], pl.from_pandas(X), pa.table(X), X.to_dict("records"), X.convert_dtypes()):
        assert from_arrays(table, y, test=(table, y)).fingerprint == dataset.fingerprint
        np.testing.assert_array_equal(features(cached.featurizer, table), expected)
    queries = saved(tmp_path, X.rename(columns=str.upper), suffix, "queries")
    chunks = read_chunks(queries, ReadOptions().for_model(cached.featurizer), need_labels=False, chunk_rows=7)
    np.testing.assert_array_equal(np.vstack([features(cached.featurizer, chunk.inputs) for chunk in chunks]), expected)


def test_a_rare_category_weighs_less_than_a_common_one():
    X = pd.DataFrame({"customer": pd.Categorical(["regular"] * 99 + ["once"])})
    featurizer = from_arrays(X, np.arange(100) % 2, validation=(X, np.arange(100) % 2)).featurizer
    regular, once, unknown = features(featurizer, pd.DataFrame({"customer": ["regular", "once", "new"]})).sum(axis=1)
    assert regular > 2 * once > unknown == 0


def test_a_file_with_text_uses_no_other_column_unless_asked_and_says_so(tmp_path, caplog):
    X, y = products()
    with caplog.at_level(logging.INFO, "topk_train"):
        dataset = load_files(saved(tmp_path, X.assign(label=y)))
    assert dataset.fingerprint == from_arrays(X.title, y).fingerprint
    assert dataset.fingerprint == from_arrays(X, y, other_columns="ignore").fingerprint
    assert "not used: shop,price (see category_columns" in caplog.text


def test_a_table_without_text_works_and_one_of_numbers_is_dense(tmp_path):
    X, y = products()
    path = saved(tmp_path, X[["shop", "price"]].assign(label=y))
    assert load_files(path).fingerprint == from_arrays(X[["shop", "price"]], y).fingerprint
    numbers = pd.DataFrame({"b": np.arange(40) / 8, "a": np.arange(40) % 3})
    path = saved(tmp_path, numbers.assign(label=y))
    dataset = load_files(path, test=path)
    assert dataset.fingerprint == from_arrays(numbers.to_numpy(), y, test=(numbers.to_numpy(), y)).fingerprint
    (chunk,) = read_chunks(
        write(tmp_path, "a,b\n1,2\n"), ReadOptions().for_model(dataset.featurizer), need_labels=False
    )
    assert chunk.inputs.tolist() == [[2, 1]]
    assert load_files(path, number_columns="a,b").featurizer.kind == "columns"


def test_roles_follow_from_all_the_values_in_any_order_and_can_be_stated(tmp_path):
    rows = np.arange(40)
    X = pd.DataFrame(
        {
            "id": rows,
            "remark": [f"the same {row % 2} long words" for row in rows],
            "name": [f"item {row}" for row in rows],
            "city": [f"New Town{row % 3}" for row in rows],
            "postcode": [f"{row * 300:05}" for row in rows],
            "day": pd.date_range("2024-01-01", periods=40),
            "is_new": rows > 9,
            "late": np.where(rows > 37, rows, np.nan),
            "empty": None,
        }
    )
    expected = {
        "text_columns": ["remark", "name"],
        "category_columns": ["city", "postcode"],
        "number_columns": ["day", "is_new", "late"],
    }
    for table in (X, X[::-1]):
        in_memory, in_file = from_arrays(table, rows % 2), load_files(saved(tmp_path, table.assign(label=rows % 2)))
        assert roles(in_memory) == roles(in_file) == expected
        assert in_memory.fingerprint == in_file.fingerprint
    stated = from_arrays(X.astype({"late": "category"}), rows % 2, category_columns="id,name").featurizer
    assert stated.read_options["category_columns"] == ["id", "name", "city", "postcode", "late"]


def test_a_json_key_that_first_appears_late_is_used(tmp_path):
    records = [{"a": row % 5, "b": "x", "label": row % 2} for row in range(2100)] + [{"a": 1, "c": 2.5, "label": 0}]
    dataset = load_files(write(tmp_path, "\n".join(map(json.dumps, records)), "rows.jsonl"))
    assert roles(dataset) == {"category_columns": ["b"], "number_columns": ["a", "c"]}


@pytest.mark.parametrize("options", [{}, {"number_columns": "price"}])
@pytest.mark.parametrize("bad", ["cheap", '"1,5"', "$3", "01/02/2024"])
def test_a_bad_number_is_refused_with_its_file_line_and_column(tmp_path, options, bad):
    good = write(tmp_path, "shop,price,label\na,1,x\nb,N/A,y\n", "good.csv")
    path = write(tmp_path, f"shop,price,label\na,2,x\n\nb,{bad},y\n", "bad.csv")
    with pytest.raises(UserError, match=r"bad\.csv, line 4, 'price': .* is not a number.*category_columns"):
        load_files([good, path], **options)


def test_wrong_columns_are_refused():
    X, y = products()
    featurizer = from_arrays(X, y).featurizer
    with pytest.raises(UserError, match="no column 'price'"):
        model_inputs(featurizer, [{"title": "tea", "shop": "Köln"}])
    with pytest.raises(UserError, match="with the columns title,shop,price"):
        model_inputs(featurizer, ["tea"])
    with pytest.raises(UserError, match="'shop' is named twice"):
        from_arrays(X, y, category_columns="shop", text_columns="shop")


def test_continuing_keeps_the_old_features_and_appends_the_new(tmp_path):
    X, y = products()
    first = from_arrays(X, y, label_texts={label: "kind of thing" for label in y})
    more = pd.DataFrame({"title": ["topic0 unheard"], "shop": ["Oslo"], "price": [1e30]})
    path = saved(tmp_path, more.assign(label="new"))
    start = ModelStart(first.featurizer, first.label_names)
    second = load_files(path, path, start=start)
    assert second.fingerprint == from_arrays(more, ["new"], validation=(more, ["new"]), start=start).fingerprint
    assert second.num_features > first.num_features + 1 and first.label_features.bags.lengths.min() >= 3
    np.testing.assert_array_equal(
        features(second.featurizer, X)[:, : first.num_features], features(first.featurizer, X)
    )
    assert second.featurizer.continues(load_featurizer(tmp_path, save_featurizer(first.featurizer, tmp_path)))
    for changed in (X.assign(price=X.price + 1), X.assign(shop=X.shop.str.upper())):
        assert not from_arrays(changed, y).featurizer.continues(first.featurizer)
    assert features(second.featurizer, more)[0, first.num_features :].all()


def test_a_damaged_model_is_refused(tmp_path):
    spec = save_featurizer(from_arrays(*products()).featurizer, tmp_path)
    content = json.loads((tmp_path / "columns.json").read_text())
    content["categories"][0][1]["Köln"] = [10**6, 1]
    for damaged in (json.dumps(content), "{", "[]"):
        (tmp_path / "columns.json").write_text(damaged)
        with pytest.raises(UserError, match="damaged"):
            load_featurizer(tmp_path, spec)


@pytest.mark.parametrize("seed", range(8))
def test_numbers_are_encoded_alike_at_any_scale_and_stay_in_range(seed):
    rng = np.random.default_rng(seed)
    numbers = rng.standard_cauchy(rng.choice([1, 30, 3000])).round(seed % 3)
    numbers[1::7] = np.nan
    asked = np.concatenate([numbers, [-np.inf, np.inf, 1e300, 0.123]])

    def encoded(factor):
        scale = NumberScale.fit(numbers * factor)
        ids, values = scale.encode(asked * factor)
        assert ids.min() >= 0 and ids.max() < scale.num_features and (values >= 0).all()
        dense = np.zeros((len(asked), scale.num_features))
        np.add.at(dense, (np.arange(len(asked))[:, None], ids), values)
        return dense

    np.testing.assert_allclose(encoded(1.0), encoded(1e-9), atol=1e-6)
    lengths = np.linalg.norm(encoded(1.0), axis=1)
    assert lengths.min() > 0.7 and lengths.max() < 1.001
