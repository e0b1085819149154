"""Findings that `evaluate routes` logs and puts at the top of its report."""

import numpy as np
import pandas as pd
from scipy.special import bdtr, bdtrc

from kithgraph.evaluation.outcomes import format_group
from kithgraph.settings import Source
from kithgraph.storage.stored import find_output

_SIGNIFICANCE_LEVEL = 0.05


def explain_no_replies(totals: pd.Series, routes: Source) -> str:
    """Return the likely cause of a reply rate of 0 in the output `routes`; "" if it is not 0."""
    if totals["replies"]:
        return ""
    if not totals["answered"]:
        return "No answer is to a routed question. Check that both have the same question_ids."
    finding = f"{totals['answered']:,.0f} routed questions were answered, none by a suggested user."
    if not _may_have_used_later_answers(routes):
        return f"{finding} Check that the routes and the answers have the same user_ids."
    return (
        f"{finding} This happens if route was given --answers from after the questions were asked: "
        "it excludes the users who have already answered. Run route again with --backtest. "
        "Otherwise, check that the routes and the answers have the same user_ids."
    )


def _may_have_used_later_answers(routes: Source) -> bool:
    """Return False if the manifest of `routes` shows that it had no --answers, or --backtest."""
    stored = find_output(routes)
    if stored is None:
        return True
    return "answers" in stored.manifest.inputs and not stored.parameters.get("backtest")


def flag_miscalibrated(counts: pd.DataFrame) -> pd.Series:
    """Return whether each group's replies differ significantly from the sum of its probabilities.

    The test is binomial and two-sided, with a Bonferroni correction for the number of groups.
    """
    replies, suggestions = counts.successes.astype(int), counts.suggestions.astype(int)
    predicted = (counts.expected / suggestions).clip(0, 1)
    tail_probabilities = np.minimum(
        bdtr(replies, suggestions, predicted), bdtrc(replies - 1, suggestions, predicted)
    )
    return 2 * tail_probabilities * len(counts) < _SIGNIFICANCE_LEVEL


def describe_miscalibrated_ranks(counts: pd.DataFrame) -> str:
    """Return how many ranks of `counts` are miscalibrated, and the first one; "" if none is."""
    miscalibrated = counts[flag_miscalibrated(counts)]
    if miscalibrated.empty:
        return ""
    first = next(miscalibrated.itertuples())
    return (
        f"The probabilities are miscalibrated at {len(miscalibrated):,} of {len(counts):,} ranks: "
        f"rank {format_group(first.Index)} was predicted at "
        f"{first.expected / first.suggestions:.1%} and replied at "
        f"{first.successes / first.suggestions:.1%}, over {first.suggestions:,} suggestions."
    )
