"""Settings of the `evaluate suggestions` command."""

from kithgraph.settings import Source
from kithgraph.tables.settings import EdgeReadOptions


class EvaluateSuggestionsSettings(EdgeReadOptions):
    """Evaluate sent suggestions against the follows that came later, and write a report.

    Example:
        kithgraph evaluate suggestions --suggestions out/sent --follows new.csv --out out/score
    """

    suggestions: Source
    """One output of quint, a directory of them, or a table: node, and the account as source or else
    query_id; optionally rank and created_at."""
    follows: Source
    """An edge list of later follows, optionally with created_at. A follow from before a suggestion
    is not an acceptance."""
