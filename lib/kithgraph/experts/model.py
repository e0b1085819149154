"""A fitted model, in memory."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.experts.candidates.expansion import REFERENCE_USER_COUNT
from kithgraph.experts.candidates.retrieval import GrmcIndex
from kithgraph.experts.features.encoder import Encoder
from kithgraph.experts.features.history import HistoryConfig, SiteHistory
from kithgraph.experts.features.term_weighting import WordStatistics
from kithgraph.experts.scoring.router import TwoStageRouter
from kithgraph.experts.sites.id_indices import find_id_indices
from kithgraph.experts.sites.site import Site
from kithgraph.experts.sites.vocabulary import Vocabulary
from kithgraph.grmc.low_rank import LowRank
from kithgraph.ranking.mlp import Mlp
from kithgraph.runtime.blas import limit_blas_threads

GRMC, SECOND_STAGE = "grmc", "second_stage"
"""The two ranking methods, each of which has its own calibration."""


class Reranker(NamedTuple):
    """The reranker's MLPs: one predicts who will answer, the other whose answer is best."""

    routing_mlp: Mlp | None
    """None if validation rejected it."""
    quality_mlp: Mlp
    encoder: Encoder | None
    """The encoder of the site's embeddings, which must encode new questions too."""


class RoutingParameters(NamedTuple):
    """The constants that a model is routed with, which its stored format determines."""

    history: HistoryConfig = HistoryConfig()
    reference_user_count: int = REFERENCE_USER_COUNT
    active_within_days: float | None = 365.0
    """The default of `route --active-within`."""


@dataclass(frozen=True)
class Model:
    """Everything that `route` needs."""

    vocabulary: Vocabulary
    user_ids: pa.Array
    factors: LowRank
    modelled_users: IntArray
    """The indices of the users who may be recommended. The others appear only as askers."""
    has_fixed_users: bool
    """Whether --users was given, so that users first seen after the fit may not be recommended."""
    site: Site
    """Past questions and answers: all of them for a reranker, otherwise only the recent ones."""
    time_unit_days: float
    """The median age of the answered questions, which scales the recency features."""
    last_answer_times: FloatArray
    """Each user's last answer time, or −inf for a user with none."""
    word_statistics: WordStatistics | None
    """None if they were not stored. Routes then have no `because`."""
    quality: FloatArray | None = None
    reranker: Reranker | None = None
    reply_weights: dict[str, FloatArray] = field(default_factory=dict)
    """Keyed by ranking method. Empty in format 1, and under the paper's objective."""
    parameters: RoutingParameters = field(default_factory=RoutingParameters)

    @property
    def end_time(self) -> float | None:
        """The time of the last answer, in days since 1970, if the model knows it."""
        return self.site.end_time if self.site.is_dated else None

    @property
    def encoder(self) -> Encoder | None:
        return self.reranker.encoder if self.reranker else None

    @limit_blas_threads()  # The learned metric must not depend on the thread count.
    def build_router(self) -> TwoStageRouter:
        """Return a `TwoStageRouter`, with the retrieval index and any reranker's history built."""
        grmc = GrmcIndex.from_factors(self.factors, self.modelled_users)
        if self.reranker is None:
            return TwoStageRouter(grmc, self.quality)
        history_config, reference_user_count, _ = self.parameters
        history = SiteHistory.from_site(
            self.site, self.vocabulary, self.time_unit_days, history_config
        )
        routing_mlp, quality_mlp, _ = self.reranker
        return TwoStageRouter(
            grmc, self.quality, history, routing_mlp, quality_mlp, reference_user_count
        )

    def with_users(self, user_ids: pa.Array) -> Model:
        """Return the model reindexed to `user_ids`, a superset, with zeros for the new users."""
        if user_ids.equals(self.user_ids):
            return self
        new_indices = find_id_indices(user_ids, self.user_ids)

        def expand_rows(rows: FloatArray, fill_value: float = 0.0) -> FloatArray:
            expanded = np.full((len(user_ids), *rows.shape[1:]), fill_value)
            expanded[new_indices] = rows
            return expanded

        return replace(
            self,
            user_ids=user_ids,
            factors=self.factors._replace(users=expand_rows(self.factors.users)),
            modelled_users=np.sort(new_indices[self.modelled_users]),
            quality=None if self.quality is None else expand_rows(self.quality),
            site=self.site.with_users(user_ids, new_indices),
            last_answer_times=expand_rows(self.last_answer_times, -np.inf),
        )

    def build_warm_start(self, words: pa.Array, user_ids: pa.Array) -> LowRank:
        """Return the factors reindexed to `words` and `user_ids`, with zeros for unknown ones."""
        row_indices = (
            find_id_indices(self.vocabulary.words, words),
            find_id_indices(self.user_ids, user_ids),
        )
        return LowRank(
            *(
                rows[indices] * (indices >= 0)[:, None]
                for rows, indices in zip(self.factors, row_indices, strict=True)
            )
        )
