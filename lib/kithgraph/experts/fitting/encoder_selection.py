"""Select and load a sentence encoder, and embed a site's questions with it."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kithgraph.arrays.types import IntArray
from kithgraph.experts.encoder_files import (
    DEFAULT_ENCODER,
    explain_encoder_errors,
    read_encoder_files,
)
from kithgraph.experts.features.encoder import EmbeddingCache, Encoder
from kithgraph.experts.sites.site import Site
from kithgraph.graphs.hashing import hash_ids
from kithgraph.runtime.iteration import DriverBlocks
from kithgraph.runtime.progress import track_stage

log = logging.getLogger(__name__)

_MIN_ANSWERED_QUESTIONS = 5000
"""With fewer answered questions, validation cannot distinguish an encoder's gain from noise."""
_TEXTS_PER_TASK = 1000


class QuestionEmbedder:
    """Embeds a site's questions on demand, each at most once."""

    def __init__(
        self, encoder: Encoder, encoder_texts: pa.ChunkedArray, requires_gain: bool
    ) -> None:
        self._encoder = encoder
        self._encoder_texts = encoder_texts
        self.requires_gain = requires_gain
        """Whether the encoder is kept only if it significantly improves validation DCG."""
        self._embeddings = np.zeros((len(encoder_texts), encoder.width), np.int16)
        self._text_hashes = np.zeros(len(encoder_texts), np.uint64)

    @staticmethod
    def from_site(
        site: Site,
        encoder_texts: pa.ChunkedArray,
        encoder_name: str | None,
        previous_encoder: Encoder | None = None,
    ) -> QuestionEmbedder | None:
        """Load `encoder_name`, or the default encoder. Return None if unnamed on a small site.

        If `previous_encoder` has the same files, its cached embeddings are reused.
        """
        if not encoder_name and len(site.find_answered_questions()) < _MIN_ANSWERED_QUESTIONS:
            return None
        encoder = load_encoder(encoder_name or DEFAULT_ENCODER)
        if previous_encoder and previous_encoder.has_same_files(encoder):
            encoder = replace(encoder, cache=previous_encoder.cache)
        return QuestionEmbedder(encoder, encoder_texts, requires_gain=not encoder_name)

    @property
    def encoder(self) -> Encoder:
        """The encoder, with a cache that has a row for each question of the site."""
        return replace(self._encoder, cache=EmbeddingCache(self._text_hashes, self._embeddings))

    def embed_questions(self, site: Site, questions: IntArray) -> Site:
        """Return `site` with embeddings for `questions` and those of earlier calls, else zeros."""
        questions = questions[self._text_hashes[questions] == 0]
        texts = self._encoder_texts.take(questions).combine_chunks()

        def encode_chunk(start: int) -> None:
            chunk = slice(start, start + _TEXTS_PER_TASK)
            self._embeddings[questions[chunk]] = self._encoder.encode(texts[chunk])
            self._text_hashes[questions[chunk]] = hash_ids(texts[chunk])

        with track_stage("Encoding questions"):
            DriverBlocks(range(0, len(questions), _TEXTS_PER_TASK)).apply(encode_chunk)
        return replace(site, embeddings=self._embeddings)


def load_encoder(name: str) -> Encoder:
    """Load the encoder `name` from a driver directory, or from the Hugging Face Hub's cache."""
    from kithgraph.experts.fitting import encoder_optimization  # onnx is slow to import.

    with explain_encoder_errors(name):
        network, tokenizer = read_encoder_files(name)
        network = encoder_optimization.quantize_by_token(network)
        if name == DEFAULT_ENCODER:
            tokenizer = encoder_optimization.skip_function_words(tokenizer)
        encoder = Encoder(
            name, np.frombuffer(network, np.uint8), np.frombuffer(tokenizer, np.uint8)
        )
        log.info("Sentence encoder: %s, with %d dimensions", name, encoder.width)
    return encoder
