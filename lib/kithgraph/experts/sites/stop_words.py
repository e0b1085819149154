"""The words that are never evidence of a topic, whatever their statistics on one site."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.types import BoolArray

_ENGLISH_STOP_WORDS = """
    a about above after again against al all also am an and another any anyone are aren't around as
    at be because been before being below best better between both but by can can't cannot could
    did didn't different do does doesn't doing don't done down during e.g each else et etc even ever
    every few find for from get gets getting good got had has have having he hello help her here
    hi him his how i i'd i'll i'm i've i.e if in into is isn't it its just know let like make many
    may me might more most much must my need needed no nor not now of off on once one only or other
    our out over own please possible question really same she should so some someone something still
    such than thank thanks that the their them then there these they this those through to too try
    trying under until up use used using very via vs want was way we were what when where whether
    which while who why will with within without won't would you your
"""
"""Function words, and the formulas of asking a question. `us` and `go` can be topics."""
_NUMBER = r"^(?:\PL*|0x[\da-f]+|\d+\pL\d+|[\d.]+(?:st|nd|rd|th))$"
_HEXADECIMAL = r"^[\da-f]{7,}$"


def flag_content_words(words: pa.Array) -> BoolArray:
    """Flag the `words` that are not English stop words, numbers or hexadecimal hashes."""
    is_stop_word = pc.is_in(words, pa.array(_ENGLISH_STOP_WORDS.split()))
    is_number = pc.match_substring_regex(words, _NUMBER)
    is_hash = pc.and_(
        pc.match_substring_regex(words, _HEXADECIMAL), pc.match_substring_regex(words, r"\d")
    )
    return np.asarray(pc.invert(pc.or_(pc.or_(is_stop_word, is_number), is_hash)))
