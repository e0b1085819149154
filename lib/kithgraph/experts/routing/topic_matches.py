"""The column `topic_match`: whether a user's past questions are related to the routed one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kithgraph.arrays.csr import CsrMatrix
from kithgraph.arrays.types import BoolArray, IntArray
from kithgraph.experts.features.embedding_features import EmbeddingIndex
from kithgraph.experts.features.encoder import Embeddings
from kithgraph.experts.features.history import QuestionBatch
from kithgraph.experts.routing.explanations import DISTINCTIVE_WORD, SHARED_WORD
from kithgraph.graphs.ids import group_row_indices

_SIMILARITY_QUANTILE, _SAMPLE_QUESTION_COUNT = 0.99, 512


class TopicMatcher(NamedTuple):
    """Decides from shared words, and from embeddings if the model has an encoder."""

    is_content_word: BoolArray
    embedding_index: EmbeddingIndex | None = None
    min_product: float = 0.0
    """Two embeddings are similar if their inner product exceeds this."""

    def with_embeddings(self, index: EmbeddingIndex) -> TopicMatcher:
        """Return a copy that uses `index`. Encoders differ in scale, so its pairs set the bound."""
        sample = index.embeddings[:: 1 + len(index.embeddings) // _SAMPLE_QUESTION_COUNT]
        products = (sample @ sample.T)[np.triu_indices(len(sample), 1)]
        min_product = float(np.quantile(products, _SIMILARITY_QUANTILE))
        return self._replace(embedding_index=index, min_product=min_product)

    def flag_matches(
        self,
        queries: QuestionBatch,
        unknown_word_counts: IntArray,
        lists: CsrMatrix,
        word_evidence: IntArray,
    ) -> BoolArray:
        """Return whether each entry of `lists` is a topic match, given its `word_evidence`.

        A word that is only shared is a coincidence, unless most of the question's words are known.
        """
        features, questions = queries.features, lists.entry_rows
        known_word_counts = np.bincount(
            features.entry_rows, self.is_content_word[features.indices], len(unknown_word_counts)
        )
        is_mostly_known = known_word_counts > unknown_word_counts
        is_match: BoolArray = word_evidence == DISTINCTIVE_WORD
        is_match |= (word_evidence == SHARED_WORD) & is_mostly_known[questions]
        if self.embedding_index is not None:
            entries = np.flatnonzero(~is_match)
            for user, rows in group_row_indices(lists.indices[entries]):
                embeddings = queries.embeddings[questions[entries[rows]]]
                is_match[entries[rows]] = self._has_similar_question(user, embeddings)
        return is_match

    def _has_similar_question(self, user: int, embeddings: Embeddings) -> BoolArray:
        """Return whether `user` answered a question that is similar to each of `embeddings`."""
        assert self.embedding_index is not None
        offsets, questions, _ = self.embedding_index.answered
        answered = self.embedding_index.embeddings[questions[offsets[user] : offsets[user + 1]]]
        return np.asarray((embeddings @ answered.T > max(0, self.min_product)).any(axis=1))
