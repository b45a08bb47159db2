"""Pieces of words, folding, typos and the weight of a text's start."""

import json
import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.data.written import lists, matrix
from topk_train.data.assembly import FeatureOptions
from topk_train.data.featurizers import corpus, piece_rules, split_texts, term_bags, text
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.spelling import MIN_LETTERS, Speller
from topk_train.data.featurizers.term_bags import START_WORDS
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.texts import Texts
from topk_train.errors import UserError

USUAL = FeatureOptions().for_text()


def fitted(texts, **options):
    return TextFeaturizer.fit(texts, **USUAL | options)


def vectors(featurizer, texts):
    return matrix(featurizer.transform(texts).bags, featurizer.num_features)


def nearest(train, query, **options):
    featurizer = fitted(train, **options)
    similarities = vectors(featurizer, train) @ vectors(featurizer, [query])[0]
    return train[similarities.argmax()] if similarities.any() else None


def inflected(rows, seed=0, stems=300, words_per_row=6):
    rng = random.Random(0)
    roots = ["".join(rng.choices("aeiouklmnpstä", k=6)) for _ in range(stems)]
    endings = ["", "n", "ssa", "lla", "sta", "iden", "ineen", "kin"]
    rng.seed(seed)
    return [" ".join(rng.choice(roots) + rng.choice(endings) for _ in range(words_per_row)) for _ in range(rows)]


@pytest.mark.parametrize(
    ("plain", "marked"),
    [
        ("izmir", "İzmir"),
        ("ISPARTA", "\u0131sparta"),
        ("creme", "CRÈME"),
        ("lodz", "Łódź"),
        ("ΟΔΟΣ", "οδός"),
        ("елка", "Ёлка"),
        ("замок", "за\u0301мок"),
        ("كتب", "كَتَـبَ"),
        ("احمد", "أحمد"),
        ("שלום", "שָׁלוֹם"),
        ("2024", "٢٠٢٤"),
    ],
)
def test_optional_marks_are_folded(plain, marked):
    for trained in (plain, marked):
        first, second = vectors(fitted([f"{trained} x", "y z"], mend_typos=False), [plain, marked])
        assert first.any() and (first == second).all()


@pytest.mark.parametrize(
    "pair", [("कल", "काल"), ("कि", "की"), ("ข้าว", "ข่าว"), ("か", "が"), ("мой", "мои"), ("강", "간")]
)
def test_marks_that_carry_the_word_stay(pair):
    first, second = vectors(fitted([f"{word} x" for word in pair]), pair)
    assert first @ second < 0.9


def test_marks_that_tell_common_words_apart_count_too():
    assert nearest(["má tôi"] * 5 + ["mà tôi"] * 5, "mà", word_pieces=False) == "mà tôi"
    assert nearest(["má tôi"] * 5 + ["con chó"] * 5, "ma", word_pieces=False) == "má tôi"


@pytest.mark.parametrize(
    ("train", "query"),
    [
        (["vanha kirjasto", "uusi sauna"], "kirjastoissamme"),
        (["das Fahrrad", "die Bahn"], "Fahrradanhänger"),
        (["上海很大", "海上很大"], "上海"),
        (["แมวกินปลา", "วกินแมปลา"], "แมว"),
        (["학교에 간다", "병원에 간다"], "학교에서는"),
        (["CC(=O)O", "CC(O)=C"], "CCC(=O)OC"),
        (["c1ccccc1O", "C1CCCCC1N"], "Nc1ccccc1"),
        (["tea", "ink"], "tea!"),
    ],
)
def test_pieces_find_the_related_text(train, query):
    assert nearest(train[::-1], query) == train[0]


def test_a_typo_is_read_as_the_word_even_without_pieces():
    featurizer = fitted(["laws of thermodynamics", "order 12345"], word_pieces=False)
    assert lists(featurizer.transform(["thermodynamcs", "12346", "lews"]).bags) == [
        [featurizer.vocabulary["thermodynamics"]],
        [],
        [],
    ]


def test_the_speller_agrees_with_trying_every_edit():
    rng = random.Random(0)
    words = ["".join(rng.choices("abc", k=rng.randrange(4, 9))) for _ in range(900)]
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(words[:300]))}
    speller, found = Speller(list(vocabulary), np.arange(len(vocabulary))), 0
    typos = sorted(set(words[300:]) - set(vocabulary))
    for word, in_a_batch in zip(typos, speller.nearest(typos), strict=True):
        splits = [(word[:place], word[place:]) for place in range(len(word) + 1)]
        edits = {head + letter + tail[cut:] for head, tail in splits for letter in ("", *"abc") for cut in (0, 1)}
        edits |= {head + tail[1] + tail[0] + tail[2:] for head, tail in splits if len(tail) > 1}
        known = [vocabulary[edit] for edit in edits if edit in vocabulary and len(edit) >= MIN_LETTERS]
        assert speller.nearest([word])[0] == in_a_batch == min(known, default=-1)
        found += bool(known)
    assert 50 < found < 500


@pytest.mark.parametrize("words_with_pieces", [None, 2])
@pytest.mark.parametrize("few_characters", [0, 10**6])
def test_weights_are_those_of_a_plain_loop(words_with_pieces, few_characters, monkeypatch):
    monkeypatch.setattr(term_bags, "_TERMS_PER_PASS", 100)
    monkeypatch.setattr(split_texts, "_PIECES_PER_PASS", 100)
    monkeypatch.setattr(text, "_FEW_CHARACTERS", few_characters)
    featurizer = fitted(inflected(60), mend_typos=False)
    style = replace(featurizer.style, words_with_pieces=words_with_pieces)
    featurizer, queries = replace(featurizer, style=style), [*inflected(30, seed=1, stems=5), ""]
    piece_ids = dict(zip(featurizer.pieces, featurizer.piece_ids, strict=True))
    for query, found in zip(queries, vectors(featurizer, queries), strict=True):
        counts, expected = Counter(), np.zeros(featurizer.num_features)
        for position, word in enumerate(style.split(query)):
            pieces = style.pieces(word) if position < (words_with_pieces or math.inf) else []
            for term in (featurizer.vocabulary.get(style.fold(word)), *map(piece_ids.get, pieces)):
                counts[term] += 1 + style.start_weight * math.exp(-position / START_WORDS)
        for term in counts.keys() - {None}:
            expected[term] = (1 + math.log(counts[term])) * featurizer.idf[term]
        np.testing.assert_allclose(found, expected / (np.linalg.norm(expected) or 1), atol=1e-6)


@pytest.mark.parametrize("texts", [inflected(40) + ["ข้าว 上海 Café"] * 2, [f"C{n}(=O)-c{n % 7}" for n in range(40)]])
def test_fitting_saving_batches_and_arrow_all_agree(texts, tmp_path, monkeypatch):
    featurizer, (features,) = TextFeaturizer.empty().extend([texts], **USUAL)
    assert featurizer.pieces
    expected = matrix(features.bags, featurizer.num_features)
    loaded = load_featurizer(tmp_path, json.loads(json.dumps(save_featurizer(featurizer, tmp_path))))
    np.testing.assert_array_equal([vectors(loaded, [row])[0] for row in texts], expected)
    queries = [*texts, *(row[:3] + row[4:] for row in texts), "", "É"]
    one_by_one = [vectors(loaded, [row])[0] for row in queries]
    monkeypatch.setattr(split_texts, "ARROW_BYTES", 0)
    monkeypatch.setattr(text, "_FEW_CHARACTERS", 0)
    np.testing.assert_array_equal(vectors(loaded, Texts.of(queries)), one_by_one)


def test_a_bound_keeps_a_word_before_the_pieces_that_only_repeat_it():
    texts = ["teapot inkwell"] * 9 + ["teapots", "oak", "oak", "elm"]
    featurizer = fitted(texts, word_pieces=True, max_features=3)
    assert (featurizer.words, featurizer.pieces) == (["teapot", "inkwell", "oak"], [])


def test_auto_follows_the_texts(monkeypatch):
    assert fitted(inflected(300, stems=10)).style.piece_sizes == ()  # Every form has rows of its own.
    assert not fitted([f"item{n % 50} item{n % 49} item{n % 60}" for n in range(100)]).style.whole_strings
    assert fitted([f"AB-{n}/x" for n in range(100)]).style.whole_strings
    monkeypatch.setattr(piece_rules, "MOST_WORDS_OF_A_SMALL_SET", 100)
    often_new, seldom_new = (fitted(inflected(rows, words_per_row=40)).style for rows in (30, 200))
    assert (often_new.words_with_pieces, often_new.piece_weight) == (None, 1)
    assert (seldom_new.words_with_pieces, seldom_new.piece_weight) == (10, 0.33)


def test_pieces_do_not_swell_a_large_vocabulary(monkeypatch):
    monkeypatch.setattr(corpus, "FREE_TERMS", 100)
    texts = inflected(300)
    with_pieces, words_alone = fitted(texts), fitted(texts, word_pieces=False)
    assert 0 < len(with_pieces.pieces) <= len(words_alone.words) and len(with_pieces.words) < len(words_alone.words)
    assert with_pieces.transform(texts).bags.lengths.all()


@pytest.mark.parametrize("options", [USUAL, {}])
def test_extending_keeps_the_style_and_the_old_terms(options):
    old = TextFeaturizer.fit(inflected(40), **options)
    new, _ = old.extend([["Zzyzx Zzyzxé", "Qwxy"]], **USUAL | {"start_weight": 9})
    assert new.style == old.style and new.num_features > old.num_features
    np.testing.assert_array_equal(vectors(new, inflected(40))[:, : old.num_features], vectors(old, inflected(40)))


@pytest.mark.parametrize("option", [{"word_pieces": "yes"}, {"start_weight": -1}, {"start_weight": "high"}])
def test_bad_options_are_named(option):
    with pytest.raises(UserError, match=next(iter(option))):
        FeatureOptions(**option)
