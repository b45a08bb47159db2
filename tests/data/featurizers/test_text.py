import json
import random

import numpy as np
import pytest

from tests.data.written import lists, matrix
from topk_train.data.featurizers import split_texts, text, words
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.featurizers.words import split_words
from topk_train.data.texts import Texts
from topk_train.errors import UserError


def random_texts(seed, pieces=("tea ", "Ink ", "pot, ", "a ", "b", "é", "茶", "+", " ", "\n", "_", "\x1b[0m", "\x1c")):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(200)]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Don't STOP_now", ["don", "t", "stop", "now"]),
        ("cafe\u0301 Straße ｔｅａ", ["café", "strasse", "tea"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("soft\u00adhyphen\u00a0c#👍", ["softhyphen", "c", "#", "👍"]),
        ("\x1b[32mgreen\x1b[0m", ["green"]),
    ],
)
def test_words_in_any_script(written, expected):
    assert split_words(written) == expected


@pytest.mark.parametrize("attach_marks", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_the_shortcuts_split_as_a_look_at_each_character_does(seed, attach_marks):
    unusual = [*"IJ= ,+#aé İß茶กั่\u0307\u030c\u00ad\u00a0\u2028\u0085½ﬁ™\u00a8👍"]
    unusual += ["\u0338", "\x1b[0m"][: seed - 3] if seed > 3 else []
    texts = random_texts(seed, unusual if seed else [chr(code) for code in range(128)])
    expected = [words.space_out(written, attach_marks).split() for written in texts]
    assert [split_words(written, attach_marks) for written in texts] == expected
    rows, distinct = words.split_many(Texts.of(texts), 0, len(texts), attach_marks)
    assert [[distinct[place] for place in row] for row in lists(rows)] == expected
    assert distinct == list(dict.fromkeys(word for row in expected for word in row))


@pytest.mark.parametrize("word_pairs", [False, True])
def test_weights_are_those_of_scikit_learn(word_pairs):
    from sklearn.feature_extraction.text import TfidfVectorizer

    train, queries = random_texts(1), random_texts(2)
    ours, (fitted,) = TextFeaturizer.empty().extend([train], word_pairs=word_pairs, min_count=2)
    splitting = {"tokenizer": split_words, "token_pattern": None, "lowercase": False}
    theirs = TfidfVectorizer(**splitting, ngram_range=(1, 1 + word_pairs), min_df=2, sublinear_tf=True).fit(train)
    assert ours.num_features == len(theirs.vocabulary_)
    # The columns are in another order, which inner products do not see.
    rows = np.vstack([matrix(features.bags, ours.num_features) for features in (fitted, ours.transform(queries))])
    expected = theirs.transform(train + queries).toarray()
    np.testing.assert_allclose(rows @ rows.T, expected @ expected.T, atol=1e-6)


def test_arrow_splits_as_python_does(monkeypatch):
    texts = Texts.of(random_texts(3))
    plain, (expected,) = TextFeaturizer.empty().extend([texts], word_pairs=True)
    monkeypatch.setattr(split_texts, "ARROW_BYTES", 0)
    monkeypatch.setattr(split_texts, "BATCH_BYTES", 200)
    monkeypatch.setattr(text, "_FEW_CHARACTERS", 0)
    quick, (fitted,) = TextFeaturizer.empty().extend([texts], word_pairs=True)
    assert quick.vocabulary == plain.vocabulary
    for features in (fitted, quick.transform(texts)):
        assert lists(features.bags) == lists(expected.bags)
        np.testing.assert_array_equal(features.bags.values, expected.bags.values)


def test_the_commonest_terms_are_kept():
    featurizer = TextFeaturizer.fit(["rare tea pot", "tea pot", "tea"], word_pairs=True, max_features=3)
    assert featurizer.vocabulary == {"tea": 0, "pot": 1}
    assert lists(featurizer.transform(["tea pot", "pot tea", "tea rare pot", ""]).bags) == [
        [0, 1, 2],
        [0, 1],
        [0, 1],
        [],
    ]


def test_extending_keeps_what_the_old_terms_give():
    old_texts = random_texts(4, ["tea ", "pot ", "leaf "])
    old = TextFeaturizer.fit(old_texts, word_pairs=True)
    new, _ = old.extend([["ink tea pot", "ink tea"]], word_pairs=True)
    assert (new.vocabulary["ink"], new.num_features) == (old.num_features, old.num_features + 2)
    before, after = (matrix(each.transform(old_texts).bags, new.num_features) for each in (old, new))
    np.testing.assert_array_equal(before, after)


def test_saving_loses_nothing_and_damage_is_noticed(tmp_path):
    texts = random_texts(5)
    featurizer = TextFeaturizer.fit(texts, word_pairs=True)
    spec = json.loads(json.dumps(save_featurizer(featurizer, tmp_path)))
    loaded = load_featurizer(tmp_path, spec)
    before, after = (matrix(each.transform(texts).bags, each.num_features) for each in (featurizer, loaded))
    np.testing.assert_array_equal(before, after)
    (tmp_path / "words.txt").write_text("tea")
    with pytest.raises(UserError, match="do not agree"):
        load_featurizer(tmp_path, spec)


def test_a_row_that_is_not_text_is_named():
    with pytest.raises(UserError, match="row 1: this model takes text, but got dict"):
        TextFeaturizer.fit(["tea"]).transform(["tea", {0: 1}])
