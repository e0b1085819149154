"""A naive Bayes feature: how much more often than others a user answers a question's words.

Let a user have n answers, k of them to questions with a word that is in a fraction s of all
answers. With the word's overdispersion α, the gamma-Poisson posterior lift is (1 + αk)/(1 + αns).
Unlike the question index, this uses all postings of a common word, and counts a word that a user
avoids as evidence against them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.scipy_sparse import Sparse
from kithgraph.arrays.top_k import find_top_k
from kithgraph.arrays.types import FloatArray, IntArray, to_read_only
from kithgraph.experts.sites.site import Site
from kithgraph.grmc.sparse_products import compute_product

_MAX_STEMS, _MAX_USERS = 16_000, 254
_DECAY_TIME = 2.0
"""In the site's time unit."""


class WordAffinityIndex(NamedTuple):
    """The log lifts of the most active users for the most frequent stems."""

    log_lifts: FloatArray
    """Stems × users, after a row and a column of zeros for all others. The last column has each
    stem's contribution to a question's length."""
    row_by_stem: IntArray
    column_by_user: IntArray

    @staticmethod
    def from_site(
        site: Site, term_weights: Sparse, users_by_activity: IntArray, time_unit_days: float
    ) -> WordAffinityIndex:
        """Index `site`. `term_weights` maps its words to stems, with the weights √α."""
        answers = site.select_non_self_answers()
        weights = np.exp((answers.time - site.end_time) / (_DECAY_TIME * time_unit_days))
        answered = Sparse(
            (weights, (answers.user, answers.question)), (site.user_count, site.question_count)
        )
        has_stem = Sparse(site.features @ term_weights > 0, dtype=float)
        fractions = answered.sum(axis=0) @ has_stem / (weights.sum() or 1)
        stems = find_top_k(fractions, _MAX_STEMS)
        stems = stems[fractions[stems] > 0]
        users = users_by_activity[:_MAX_USERS]
        alphas = np.zeros(term_weights.shape[1])
        alphas[term_weights.indices] = term_weights.data**2
        alphas = alphas[stems, None]
        observed = (answered[users] @ has_stem)[:, stems].toarray().T
        expected = np.outer(fractions[stems], answered[users].sum(axis=1))
        log_lifts = np.log((1 + alphas * observed) / (1 + alphas * expected))
        table = np.pad(np.hstack([log_lifts, alphas.clip(max=1)]), ((1, 0), (1, 0)))
        return WordAffinityIndex(
            to_read_only(table, np.float32),
            _build_position_lookup(stems, term_weights.shape[1]),
            _build_position_lookup(users, site.user_count),
        )

    def compute_feature(self, stems: CsrMatrix, lists: CsrMatrix) -> FloatArray:
        """Return each entry's sum of log lifts over its question's `stems`, divided by √length."""
        has_stem = CsrMatrix(
            stems.offsets, self.row_by_stem[stems.indices], np.ones(len(stems.indices))
        )
        sums = compute_product(has_stem, self.log_lifts)
        sums /= np.sqrt(sums[:, -1:] + 1)
        return np.asarray(sums[lists.entry_rows, self.column_by_user[lists.indices]])


def _build_position_lookup(indices: IntArray, size: int) -> IntArray:
    """Return an array of `size` with the one-based position of each of `indices`, otherwise 0."""
    positions = np.zeros(size, np.int32)
    positions[indices] = np.arange(1, len(indices) + 1)
    return to_read_only(positions)
