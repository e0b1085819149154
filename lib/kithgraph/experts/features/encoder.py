"""A pretrained sentence encoder, run with ONNX Runtime."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kithgraph.arrays.types import IntArray
from kithgraph.graphs.hashing import Hashes, hash_ids

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Embeddings = NDArray[np.int16]
"""For each question, a vector of norm `EMBEDDING_NORM`, or zeros. No columns without an encoder."""
EMBEDDING_NORM = 2048
"""Inner products of integer vectors of this norm are exact in float32, in any summation order."""
_MAX_TOKENS = 64
_TOKENS_PER_BATCH = 256
_ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
"""The field of a tokenized text for each input of a network."""


@dataclass(frozen=True)
class EmbeddingCache:
    """Embeddings by the 64-bit hash of their text."""

    text_hashes: Hashes
    """0 for a row of `embeddings` that is unused."""
    embeddings: Embeddings

    def find_rows(self, texts: pa.Array) -> IntArray:
        """Return the row of each of `texts`, or −1."""
        hashes = hash_ids(texts)
        indices = np.searchsorted(self.text_hashes, hashes, sorter=self._order)
        rows = self._order[indices % len(self._order)]
        return np.where(self.text_hashes[rows] == hashes, rows, -1)

    @cached_property
    def _order(self) -> IntArray:
        return np.argsort(self.text_hashes)


@dataclass(frozen=True)
class Encoder:
    """The contents of an encoder's files, which are parsed on first use."""

    name: str
    network: NDArray[np.uint8]
    """An ONNX file whose first output has a vector for each token."""
    tokenizer: NDArray[np.uint8]
    """The bytes of a tokenizer.json file."""
    cache: EmbeddingCache | None = None
    """Embeddings that these files produced earlier."""

    @cached_property
    def width(self) -> int:
        """The embedding dimension."""
        return int(self._compute_mean_token_vectors([self._tokenizer.encode("z")]).shape[1])

    def has_same_files(self, other: Encoder) -> bool:
        """Return whether `other` computes the same embeddings."""
        has_same_network = np.array_equal(self.network, other.network)
        return has_same_network and np.array_equal(self.tokenizer, other.tokenizer)

    def encode(self, texts: pa.Array) -> Embeddings:
        """Return the embeddings of `texts`. Each depends only on its own text."""
        distinct = texts.fill_null("").dictionary_encode()
        embeddings = np.zeros((len(distinct.dictionary), self.width), np.int16)
        is_missing = np.asarray(pc.not_equal(distinct.dictionary, ""))
        if self.cache:
            cache_rows = self.cache.find_rows(distinct.dictionary)
            embeddings[cache_rows >= 0] = self.cache.embeddings[cache_rows[cache_rows >= 0]]
            is_missing = is_missing & (cache_rows < 0)
        missing_texts = distinct.dictionary.filter(is_missing).to_pylist()
        embeddings[is_missing] = self._run_network(missing_texts)
        return np.asarray(embeddings[distinct.indices.to_numpy()])

    def _run_network(self, texts: list[str]) -> Embeddings:
        """Embed `texts` in batches of equal token count, which need no padding."""
        encodings = [self._tokenizer.encode(text) for text in texts]
        lengths = np.array([len(encoding) for encoding in encodings])
        embeddings = np.zeros((len(texts), self.width), np.int16)
        for length in np.unique(lengths[lengths > 0]):
            rows = np.flatnonzero(lengths == length)
            batch_size = max(1, _TOKENS_PER_BATCH // length) if self._supports_batches else 1
            for batch in np.split(rows, range(batch_size, len(rows), batch_size)):
                vectors = self._compute_mean_token_vectors([encodings[row] for row in batch])
                norms = np.linalg.norm(vectors, axis=1, keepdims=True)
                embeddings[batch] = np.rint(vectors * (EMBEDDING_NORM / np.where(norms, norms, 1)))
        return embeddings

    def _compute_mean_token_vectors(self, encodings: list[Encoding]) -> NDArray[np.float32]:
        inputs = {
            model_input.name: np.array(
                [getattr(encoding, _ENCODING_FIELDS[model_input.name]) for encoding in encodings],
                np.int64,
            )
            for model_input in self._session.get_inputs()
        }
        return np.asarray(self._session.run(None, inputs)[0].mean(axis=1))

    @cached_property
    def _supports_batches(self) -> bool:
        """False if the batch size is fixed, or if quantization scales depend on the batch."""
        has_fixed_size = isinstance(self._session.get_inputs()[0].shape[0], int)
        return not has_fixed_size and b"DynamicQuantize" not in self.network.tobytes()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_buffer(self.tokenizer.tobytes())
        tokenizer.no_padding()
        tokenizer.enable_truncation(_MAX_TOKENS)
        return tokenizer

    @cached_property
    def _session(self) -> Any:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The import would send telemetry.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(
            self.network.tobytes(), options, ["CPUExecutionProvider"]
        )
