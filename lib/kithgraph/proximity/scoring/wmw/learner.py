"""Learn a query's edit by one of the WMW methods, on the whole graph or near the query."""

import functools

from kithgraph.proximity.accumulator import SparseAccumulator
from kithgraph.proximity.graph import NO_EDIT, Query, RankOneEdit, WalkGraph
from kithgraph.proximity.matrices import compute_series_order, sum_neumann_series
from kithgraph.proximity.scoring.wmw.basic import fit_basic_edit
from kithgraph.proximity.scoring.wmw.problem import WmwProblem
from kithgraph.proximity.scoring.wmw.rank_one import fit_rank_one_edit
from kithgraph.proximity.scoring.wmw.subgraph import Subgraph, extract_local_subgraph
from kithgraph.proximity.settings import QuerySettings

_SERIES_ERROR = 1e-5


class WmwLearner:
    """Learns edits by the WMW method in `settings.method`."""

    def __init__(
        self, graph: WalkGraph, accumulator: SparseAccumulator, settings: QuerySettings, c: float
    ) -> None:
        self._graph = graph
        self._accumulator = accumulator
        self._settings = settings
        self._c = c

    def __call__(self, query: Query, strength: float) -> RankOneEdit:
        """Return the edit for `query`, with λ divided by `strength`; empty without a label pair."""
        if len(query.positives) == 0 or len(query.negatives) == 0:
            return NO_EDIT
        method = self._settings.method
        order = compute_series_order(self._c, _SERIES_ERROR)
        if method == "localized":
            subgraph = extract_local_subgraph(self._graph, self._accumulator, self._c, query)
        else:
            subgraph = self._full_subgraph
        query = subgraph.remap_query(query)
        width = self._settings.loss_width
        penalty = self._settings.edit_penalty / strength
        problem = WmwProblem(subgraph, query, self._c, width, penalty)
        if strength > 1:  # A narrow loss is flat for a pair that is far out of order.
            visits = sum_neumann_series(subgraph.matrix, self._c, order, problem.restart_vector)
            max_violation = visits[query.negatives].max() - visits[query.positives].min()
            problem = problem._replace(width=max(width, float(max_violation) / 2))
        if method == "basic":
            return fit_basic_edit(problem)
        if method == "taylor":
            order = self._settings.taylor_order
        return fit_rank_one_edit(problem, order, is_local=method == "localized")

    @functools.cached_property
    def _full_subgraph(self) -> Subgraph:
        return Subgraph.from_graph(self._graph)
