import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from kithgraph.ranking import ensemble_training, signed_training
from kithgraph.ranking.mlp import Mlp, predict_probabilities
from tests.reference.proximity import compute_numerical_gradient


def compute_reference_logits(mlp, rows):
    return rows @ mlp.direct + np.maximum(rows @ mlp.hidden + mlp.bias, 0) @ mlp.output


def create_mlp(rng, feature_count, unit_count):
    shapes = feature_count, (feature_count, unit_count), unit_count, unit_count
    return Mlp(*(rng.normal(size=shape).astype(np.float32) for shape in shapes))


@pytest.mark.parametrize("unit_count", [0, 5])
def test_scores_and_probabilities_match_the_formula(unit_count):
    rng = np.random.default_rng(0)
    mlp, rows = create_mlp(rng, 7, unit_count), rng.normal(size=(300, 7)).astype(np.float32)
    expected = compute_reference_logits(mlp, rows)
    assert mlp.score(rows) == pytest.approx(expected, abs=1e-4)
    assert predict_probabilities(mlp, rows.T.copy()) == pytest.approx(softmax(expected), rel=1e-4)


def test_score_does_not_depend_on_the_position_in_the_batch():
    rng = np.random.default_rng(0)
    mlp, rows = create_mlp(rng, 7, 5), rng.normal(size=(300, 7)).astype(np.float32)
    assert mlp.score(rows).tolist() == [mlp.score(row[None]).item() for row in rows]


def test_probability_is_positive_for_a_very_low_logit():
    mlp = Mlp.from_linear(np.ones(1, np.float32))
    assert predict_probabilities(mlp, np.array([[0, -1000]], np.float32))[1] > 0


def test_signed_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    weights, features = rng.normal(size=(5, 4)), rng.normal(size=(2, 4, 9))
    targets, lengths = np.eye(2, 9) + np.eye(2, 9, 3), np.array([9, 6])

    def compute_loss(weights):
        mlp = Mlp(weights[0], weights[1:].T, 0, np.array([-0.4, 0.4, -0.4, 0.4]))
        return -sum(
            targets[i, :length] @ log_softmax(compute_reference_logits(mlp, features[i].T[:length]))
            for i, length in enumerate(lengths)
        )

    actual = signed_training.compute_gradient(
        signed_training.to_mlp(weights.astype(np.float32)),
        features.astype(np.float32),
        targets.astype(np.float32),
        lengths,
        np.arange(2),
    )
    assert actual == pytest.approx(compute_numerical_gradient(compute_loss, weights), abs=1e-4)


def test_ensemble_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    weights, rows, gains = rng.normal(size=22), rng.normal(size=(9, 4)), rng.random(9)
    groups = ensemble_training.TrainingGroups(np.array([0, 2, 5, 9]), rows, gains)

    def compute_loss(weights):
        logits = compute_reference_logits(ensemble_training.view_as_mlp(weights, 4), rows)
        return -gains[:2] @ log_softmax(logits[:2]) - gains[5:] @ log_softmax(logits[5:])

    actual = np.zeros(22)
    mlp, gradients = (ensemble_training.view_as_mlp(array, 4) for array in (weights, actual))
    ensemble_training.add_gradient(mlp, groups, np.array([2, 0]), gradients)
    assert actual == pytest.approx(compute_numerical_gradient(compute_loss, weights), abs=1e-4)
