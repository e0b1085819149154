"""Tokenize questions into counts of their words and tags.

Arrow splits the text at whitespace, and only the distinct tokens pass through Python.
"""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import ArrayLike

from kithgraph.arrays.ragged import compute_offsets
from kithgraph.arrays.scipy_sparse import Sparse, narrow_offsets

TEXT_COLUMNS = ("title", "body", "text")
TAG_PREFIX = "["
_MAX_WORD_LENGTH = 40
_MAX_ENCODER_TEXT_LENGTH = 300
_HTML_ELEMENTS = (
    "a|abbr|address|article|aside|audio|b|big|blockquote|body|br|button|caption|center|cite|code|"
    "col|colgroup|dd|del|details|dfn|div|dl|dt|em|figcaption|figure|font|footer|form|h[1-6]|head|"
    "header|hr|html|i|iframe|img|input|ins|kbd|label|li|link|main|mark|meta|nav|ol|option|p|"
    "picture|pre|q|s|samp|section|select|small|source|span|strike|strong|sub|summary|sup|svg|"
    r"table|tbody|td|textarea|tfoot|th|thead|title|tr|tt|u|ul|var|video|wbr|o:p"
)
_BOOLEAN_ATTRIBUTES = (
    r"allowfullscreen|checked|controls|disabled|hidden|nowrap|open|selected|data-[\w-]+|alt"
)
_QUOTED_ATTRIBUTE = r"""\s+[\w:-]+\s*=\s*(?:"[^"]*"|'[^']*')"""
_ATTRIBUTE = rf"""(?:{_QUOTED_ATTRIBUTE}|\s+[\w:-]+=[^\s"'<>]+|\s+(?:{_BOOLEAN_ATTRIBUTES}))"""
_MARKUP = (
    r"(?is)<!--.*?-->|<!doctype[^<>]*>|<script\b.*?</script>|<style\b.*?</style>|</[a-z][\w:-]*\s*>"
    rf"|<(?:{_HTML_ELEMENTS}|[a-z][\w:-]*{_QUOTED_ATTRIBUTE}){_ATTRIBUTE}*\s*/?>"
)
"""Matches HTML tags, but not `if a<b and c>d`, where `b` is an element but `and c` no
attributes."""
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\w--[{_UNSPACED_SCRIPTS}]]"
_WORD = regex.compile(
    rf"(?V1)([{_UNSPACED_SCRIPTS}]+)|((?:^\.)?{_LETTER}+(?:[.'’]{_LETTER}+)*(?:(?:\+\+|#)\d*(?!\w))?)"
)


class WordCounts(NamedTuple):
    """A sparse questions × words matrix of counts, and the word of each column."""

    words: pa.Array
    matrix: Sparse

    def reindex_columns(self, words: pa.Array) -> Sparse:
        """Return the counts with one column for each of `words`, dropping all other words."""
        # Arrow hashes the second array, and one question has far fewer words than a vocabulary.
        own_columns = pc.index_in(words, self.words).fill_null(-1).to_numpy()
        word_indices = np.full(len(self.words), -1, np.int32)
        word_indices[own_columns[own_columns >= 0]] = np.flatnonzero(own_columns >= 0)
        columns = word_indices[self.matrix.indices]
        is_known = columns >= 0
        offsets = compute_offsets(is_known)[self.matrix.indptr]
        csr_arrays = (self.matrix.data[is_known], columns[is_known], narrow_offsets(offsets))
        rows = Sparse(csr_arrays, shape=(self.matrix.shape[0], len(words)))
        rows.sort_indices()
        return rows


def count_words(questions: pa.RecordBatch) -> WordCounts:
    """Count the words of title, body and text, and tags as `[tag]`. A title is never HTML."""
    word_indices: dict[str, int] = {}
    names = questions.schema.names
    matrices = []
    if texts := [_strip_markup(questions, name) for name in TEXT_COLUMNS if name in names]:
        text = pc.binary_join_element_wise(*texts, " ", null_handling="replace")
        tokens = pc.utf8_split_whitespace(text)
        matrices.append(_count_token_words(tokens, split_token, word_indices))
    if "tags" in names:
        matrices.append(_count_token_words(questions["tags"], _format_tag, word_indices))
    for matrix in matrices[:-1]:
        matrix.resize(len(questions), len(word_indices))
    return WordCounts(pa.array(list(word_indices), pa.string()), sum(matrices[1:], matrices[0]))


def build_encoder_texts(questions: pa.RecordBatch) -> pa.Array:
    """Return each question's encoder input: its title, or else leading text, then any tags."""
    encoder_texts = pa.repeat("", len(questions))
    for name in TEXT_COLUMNS:
        if (
            name in questions.schema.names
            and pc.any(is_blank := pc.equal(encoder_texts, "")).as_py()
        ):
            text = pc.utf8_trim_whitespace(_strip_markup(questions, name).fill_null(""))
            encoder_texts = pc.if_else(is_blank, text, encoder_texts)
    if "tags" in questions.schema.names:
        tags = pc.binary_join(questions["tags"], " ")
        encoder_texts = pc.binary_join_element_wise(encoder_texts, tags, " ", null_handling="skip")
    return pc.utf8_slice_codeunits(
        pc.utf8_trim_whitespace(encoder_texts), 0, _MAX_ENCODER_TEXT_LENGTH
    )


def split_token(token: str) -> Iterable[str]:
    """Split `token` into case-folded words, such as `c++`, `c#` and `node.js`.

    Scripts without spaces yield character bigrams.
    """
    if token.isascii() and token.isalnum():
        words = [token.lower()]
    else:
        words = []
        for run, word in _WORD.findall(_normalize_text(html.unescape(token))):
            bigrams = (run[start : start + 2] for start in range(max(1, len(run) - 1)))
            words += bigrams if run else [word.replace("’", "'").removesuffix("'s")]
    return (word for word in words if len(word) <= _MAX_WORD_LENGTH)


def _strip_markup(questions: pa.RecordBatch, column_name: str) -> pa.Array:
    """Return the column `column_name` without HTML markup. Titles are returned unchanged."""
    texts = questions[column_name]
    # Arrow compiles the pattern on each call, which takes a millisecond.
    if column_name == "title" or not pc.match_substring(texts, "<").true_count:
        return texts
    return pc.replace_substring_regex(texts, _MARKUP, " ")


def _format_tag(tag: str) -> Iterable[str]:
    """Return the word `[tag]`, normalized, in a list that is empty if `tag` is."""
    return [f"{TAG_PREFIX}{_normalize_text(tag)}]"] if tag else []


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _count_token_words(
    tokens: pa.Array, split: Callable[[str], Iterable[str]], word_indices: dict[str, int]
) -> Sparse:
    """Return word counts as (questions × tokens) · (tokens × words), extending `word_indices`."""
    encoded = pc.list_flatten(tokens).fill_null("").dictionary_encode()
    lengths = pc.list_value_length(tokens).fill_null(0).to_numpy()
    columns: list[int] = []
    row_ends = []
    for token in encoded.dictionary.to_pylist():
        columns += [word_indices.setdefault(word, len(word_indices)) for word in split(token)]
        row_ends.append(len(columns))
    token_counts = _build_incidence_matrix(
        encoded.indices.to_numpy(), np.cumsum(lengths), len(row_ends)
    )
    return token_counts @ _build_incidence_matrix(columns, row_ends, len(word_indices))


def _build_incidence_matrix(columns: ArrayLike, row_ends: ArrayLike, column_count: int) -> Sparse:
    """Return a CSR matrix with a 1 at each of `columns`, whose rows end at `row_ends`."""
    columns = np.asarray(columns, np.int32)
    offsets = np.append(0, row_ends).astype(np.int32)
    ones = np.ones(len(columns), np.float32)
    return Sparse((ones, columns, offsets), shape=(len(offsets) - 1, column_count))
