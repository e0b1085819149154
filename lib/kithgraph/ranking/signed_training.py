"""Train an `Mlp` whose output weights are fixed at −0.4, +0.4, −0.4, …, in compiled code.

A rectifier's scale can move into its input weights, so the output layer needs only signs. The
trainable parameters are one matrix: row 0 is the linear term, and each other row is a hidden unit.
A constant feature carries the biases. No step uses BLAS, so the thread count changes no weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import BoolArray, Float32Array, FloatArray, Int64Array
from kithgraph.kernels import kernel
from kithgraph.ranking.adam import AdamConfig, minimize_loss
from kithgraph.ranking.mlp import Mlp, compute_softmax, run_forward_pass

_OUTPUT_WEIGHT = 0.4
"""Below 1, so that the hidden units move the logits more slowly than the linear term does."""


class TrainingExample(NamedTuple):
    """One list of candidates, with binary relevance."""

    features: Float32Array
    """Features × candidates."""
    is_relevant: BoolArray
    weight: float = 1.0
    """The factor on this list's loss."""


def train_signed_mlp(
    examples: Sequence[TrainingExample],
    batches: Sequence[Int64Array],
    initial_direct: Float32Array,
    initial_hidden: FloatArray,
    bias_feature: int,
    optimizer: AdamConfig,
) -> Mlp:
    """Return the model that minimizes the softmax cross-entropy of `examples`.

    Each of `batches` holds the example indices of one step. `initial_direct` applies to raw
    features, and `initial_hidden` (units × features) to standardized ones. The feature at index
    `bias_feature` is always 1.
    """
    all_columns = np.hstack([example.features for example in examples])
    mean, deviation = all_columns.mean(1), all_columns.std(1) + 0.01
    mean[bias_feature], deviation[bias_feature] = 0, 1
    lengths = np.array([len(example.is_relevant) for example in examples])
    features = np.zeros((len(examples), len(all_columns), lengths.max()), np.float32)
    targets = np.zeros((len(examples), lengths.max()), np.float32)
    for i, (columns, is_relevant, weight) in enumerate(examples):
        features[i, :, : lengths[i]] = (columns - mean[:, None]) / deviation[:, None]
        targets[i, : lengths[i]] = weight * is_relevant / np.sqrt(is_relevant.sum())

    weights = np.vstack([initial_direct * deviation, initial_hidden], dtype=np.float32)
    minimize_loss(
        weights,
        lambda batch: compute_gradient(to_mlp(weights), features, targets, lengths, batch),
        batches,
        optimizer,
    )
    weights /= deviation
    weights[:, bias_feature] -= (weights * mean).sum(1)
    return to_mlp(weights)


def to_mlp(weights: Float32Array) -> Mlp:
    """Return the model that the parameter matrix `weights` defines."""
    signs = np.resize(np.array([-_OUTPUT_WEIGHT, _OUTPUT_WEIGHT], np.float32), len(weights) - 1)
    return Mlp(weights[0], weights[1:].T.copy(), np.zeros_like(signs), signs)


@kernel(fastmath=True)
def compute_gradient(
    mlp: Mlp, features: Float32Array, targets: Float32Array, lengths: Int64Array, batch: Int64Array
) -> Float32Array:
    """Return the gradient of −Σ target·log(probability) with respect to the parameter matrix.

    `features` and `targets` are padded beyond `lengths`; `batch` indexes their first axis.
    """
    gradient = np.zeros((1 + len(mlp.output), len(mlp.direct)), np.float32)
    for example in batch:
        columns, count = features[example], lengths[example]
        logits, preactivations = run_forward_pass(mlp, columns, count)
        probabilities, target_sum = compute_softmax(logits), targets[example].sum()
        logit_errors, unit_errors = np.empty(count, np.float32), np.empty(count, np.float32)
        for i in range(count):
            logit_errors[i] = target_sum * probabilities[i] - targets[example, i]
        _add_products(columns, logit_errors, gradient[0])
        for unit, sign in enumerate(mlp.output):
            for i in range(count):
                unit_errors[i] = sign * logit_errors[i] * np.float32(preactivations[unit, i] > 0)
            _add_products(columns, unit_errors, gradient[1 + unit])
    return gradient


@kernel(inline="always")
def _add_products(columns: Float32Array, errors: Float32Array, out: Float32Array) -> None:
    """Add `columns[:, : len(errors)] @ errors` to `out`."""
    for feature in range(len(columns)):
        product = np.float32(0)
        for i in range(len(errors)):
            product += errors[i] * columns[feature, i]
        out[feature] += product
