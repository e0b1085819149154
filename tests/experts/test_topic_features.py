import numpy as np
import pytest

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import Sparse, from_scipy
from kithgraph.experts.features.encoder import EMBEDDING_NORM
from kithgraph.experts.features.metric_learning import fit_projection
from kithgraph.experts.features.term_weighting import build_term_weights
from kithgraph.experts.features.word_affinity import WordAffinityIndex
from kithgraph.experts.model_tables import load_model
from tests.experts.sites import fit_community_model


def test_projection_keeps_the_direction_that_predicts_the_answerer():
    rng = np.random.default_rng(0)
    authors = np.arange(400) % 2
    vectors = rng.normal(0, 300, (400, 30))
    vectors[:, 7] = (authors - 0.5) * 400
    embeddings = vectors.astype(np.int16)
    projection = fit_projection(embeddings, Sparse((np.ones(400), (authors, np.arange(400)))))
    images = projection.apply(embeddings)

    def compute_neighbour_accuracy(rows):
        products = rows.astype(float) @ rows.T
        np.fill_diagonal(products, -np.inf)
        return np.mean(authors[products.argmax(axis=1)] == authors)

    assert compute_neighbour_accuracy(embeddings) < 0.75 < 0.9 < compute_neighbour_accuracy(images)
    np.testing.assert_allclose(np.linalg.norm(images, axis=1), EMBEDDING_NORM, atol=3)
    np.testing.assert_array_equal(projection.apply(embeddings[5:6]), images[5:6])
    assert not projection.apply(np.zeros((1, 30), np.int16)).any()


def test_projection_of_identical_embeddings_is_zero():
    embeddings = np.full((3, 4), 1024, np.int16)
    assert not fit_projection(embeddings, Sparse(np.eye(3))).apply(embeddings).any()


def test_word_affinity_matches_its_definition():
    model = load_model(fit_community_model())
    site, answers = model.site, model.site.select_non_self_answers()
    term_weights, _ = build_term_weights(site, model.vocabulary, 100)
    users = np.unique(answers.user)[:4].astype(np.int32)
    index = WordAffinityIndex.from_site(site, term_weights, users[:3], 100)
    question = answers.question[0]
    stems = site.features @ term_weights
    lists = CsrMatrix.from_pairs(np.zeros(4, int), users, 1)
    *actual, unindexed = index.compute_feature(from_scipy(stems[[question]]), lists)

    has_stem = stems.toarray() > 0
    alphas = term_weights.toarray().max(axis=0)[has_stem[question]] ** 2
    answer_stems = has_stem[answers.question][:, has_stem[question]]
    weights = np.exp((answers.time - site.end_time) / 200)
    fractions = weights @ answer_stems / weights.sum()
    for value, user in zip(actual, users[:3], strict=True):
        user_weights = weights * (answers.user == user)
        lifts = (1 + alphas * (user_weights @ answer_stems)) / (
            1 + alphas * user_weights.sum() * fractions
        )
        expected = np.log(lifts).sum() / np.sqrt(1 + alphas.clip(max=1).sum())
        assert value == pytest.approx(expected, abs=1e-4)
        assert value != 0
    assert unindexed == 0
