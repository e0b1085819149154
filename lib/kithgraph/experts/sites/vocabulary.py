"""TF-IDF: convert word counts, or precomputed vectors, to the model's input vectors q."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.ragged import compute_entry_rows
from kithgraph.arrays.scipy_sparse import Sparse, narrow_offsets
from kithgraph.arrays.types import FloatArray, IntArray
from kithgraph.experts.sites.corpus import Corpus, ShardedCorpus
from kithgraph.experts.sites.site import Site
from kithgraph.experts.sites.text import WordCounts
from kithgraph.graphs.grouping import reduce_by_key
from kithgraph.runtime.sharing import collect

CONSTANT_WORD = ""
"""The routing objective's bias term: a last word in every question. It models general activity."""
_CONSTANT_VALUE = 0.2
_MAX_QUESTIONS_TO_KEEP_RARE_WORDS = 500
"""On a site with more questions than this, a word that only one of them has is noise."""
_FREQUENCY_SCHEMA = pa.schema({"word": pa.string(), "document_frequency": pa.int64()})


class Vocabulary(NamedTuple):
    """A model's words, and their weights."""

    words: pa.Array
    """For precomputed vectors, the column positions "0", "1" and so on."""
    weights: FloatArray
    """Inverse document frequencies."""
    is_text: bool
    is_normalized: bool
    """Whether rows become unit-length TF-IDF plus the constant word, or stay unchanged."""

    @staticmethod
    def from_corpus(
        corpus: ShardedCorpus, feature_names: pa.Array, *, is_normalized: bool, max_words: int
    ) -> Vocabulary:
        """Learn the `max_words` most frequent words, or keep all `feature_names` for vectors."""
        words = feature_names
        weights = np.ones(len(feature_names))
        is_text = corpus.is_text
        if is_text:
            frequent_words = _find_frequent_words(corpus, max_words)
            idf = _compute_idf(
                frequent_words["document_frequency"].to_numpy(), corpus.question_count
            )
            words = frequent_words["word"].combine_chunks().filter(idf > 0)
            weights = idf[idf > 0] if is_normalized else np.ones(len(words))
        if is_normalized:
            words = pa.concat_arrays([words, pa.array([CONSTANT_WORD])])
            weights = np.append(weights, _CONSTANT_VALUE)
        return Vocabulary(words, weights, is_text, is_normalized)

    def encode(self, counts: WordCounts) -> Sparse:
        """Return a feature row for each question of `counts`, ignoring unknown words."""
        known_words = self.words[: len(self.words) - self.is_normalized]
        rows = counts.reindex_columns(known_words).astype(np.float64)
        if not self.is_normalized:
            return rows
        if self.is_text:
            rows.data = (1 + np.log(rows.data)) * self.weights[rows.indices]
        return self._normalize_and_append_constant(rows)

    def reweight_site(self, site: Site, cutoff: int) -> Site:
        """Return the encoded `site` with IDF weights from only the questions before `cutoff`."""
        if not self.is_text:
            return site
        rows = site.features[:, :-1]
        document_frequencies = np.bincount(
            rows.indices[: rows.indptr[cutoff]], minlength=rows.shape[1]
        )
        rows.data *= (_compute_idf(document_frequencies, cutoff) / self.weights[:-1])[rows.indices]
        rows.eliminate_zeros()
        return replace(site, features=self._normalize_and_append_constant(rows))

    def _normalize_and_append_constant(self, rows: Sparse) -> Sparse:
        """Return `rows` with unit norms and a last column. SciPy's `hstack` is slow on one row."""
        row_count, column_count = rows.shape
        entry_rows, row_ends = compute_entry_rows(rows.indptr), rows.indptr[1:]
        norms = np.sqrt(np.bincount(entry_rows, rows.data**2, row_count))
        values = rows.data * (1 / np.where(norms > 0, norms, 1))[entry_rows]
        csr_arrays = (
            np.insert(values, row_ends, self.weights[-1]),
            np.insert(rows.indices, row_ends, column_count),
            narrow_offsets(rows.indptr + np.arange(row_count + 1)),
        )
        return Sparse(csr_arrays, shape=(row_count, column_count + 1))


def _find_frequent_words(corpus: ShardedCorpus, max_words: int) -> pa.Table:
    """Return the top `max_words` words by `document_frequency`, in descending order."""

    def count_document_frequencies(shard: Corpus) -> pa.RecordBatch:
        document_frequencies = np.bincount(shard.site.features.indices, minlength=len(shard.words))
        return pa.record_batch([shard.words, document_frequencies], schema=_FREQUENCY_SCHEMA)

    def select_most_frequent(batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
        words = pa.Table.from_batches(batches, _FREQUENCY_SCHEMA)
        order = pc.sort_indices(
            words, [("document_frequency", "descending"), ("word", "ascending")]
        )
        return list(words.take(order[:max_words]).to_batches())

    totals = reduce_by_key(
        corpus.shards.map(count_document_frequencies), "word", corpus.shards.partition_count
    )
    words = select_most_frequent(collect(totals.map_partitions(select_most_frequent)))
    totals.release()
    return pa.Table.from_batches(words, _FREQUENCY_SCHEMA)


def _compute_idf(document_frequencies: IntArray, question_count: int) -> FloatArray:
    """Return each word's smoothed inverse document frequency, or 0 if the word is too rare."""
    is_usable = document_frequencies > (question_count > _MAX_QUESTIONS_TO_KEEP_RARE_WORDS)
    return np.asarray(is_usable * (1 + np.log((1 + question_count) / (1 + document_frequencies))))
