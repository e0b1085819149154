"""A graph with its fitted method: the shared starting state of batch tasks and single queries."""

from collections.abc import Mapping
from dataclasses import dataclass

from kithgraph.graphs.graph import Graph
from kithgraph.graphs.node_sets import NodeSet
from kithgraph.proximity.engine import FittedMethod, QueryEngine, fit_method
from kithgraph.proximity.model_tables import load_model
from kithgraph.proximity.node_table.shards import load_node_values
from kithgraph.proximity.precomputed import IndexedGraph, index_graph
from kithgraph.proximity.scoring.calibration import resolve_calibration
from kithgraph.proximity.scoring.user_sample import UserSample
from kithgraph.proximity.settings import QuerySettings
from kithgraph.proximity.training_data import prepare_training
from kithgraph.ranking.filters.masks import ItemMasks
from kithgraph.ranking.filters.rule_tables import RuleSet
from kithgraph.runtime.progress import track_stage


@dataclass(frozen=True)
class PreparedRanker:
    """The inputs of a `QueryEngine`, small enough for a task's closure to capture."""

    indexed_graph: IndexedGraph
    settings: QuerySettings
    method: FittedMethod
    global_filter_nodes: dict[str, NodeSet]
    """The nodes of the rules that apply to all queries, by filter name."""

    @staticmethod
    def fit(
        graph: Graph, settings: QuerySettings, filters: Mapping[str, RuleSet], expects_likes: bool
    ) -> "PreparedRanker":
        """Fit or load `settings.method` for `graph`, and build the global sets of `filters`."""
        if settings.model is None:
            indexed_graph, method = _train_method(graph, settings, expects_likes)
        else:
            indexed_graph, method = _load_method(graph, settings)
        without_inputs = settings.model_copy(update=dict.fromkeys(settings.get_input_names()))
        global_filter_nodes = {
            name: rules.build_global_set(graph.node_count)
            for name, rules in filters.items()
            if rules.global_count
        }
        return PreparedRanker(indexed_graph, without_inputs, method, global_filter_nodes)

    @property
    def graph(self) -> Graph:
        return self.indexed_graph.graph

    def create_engine(self) -> QueryEngine:
        """Return a new query engine, for use by one thread at a time."""
        return QueryEngine(self.indexed_graph.open(), self.settings, self.method, self.read_masks())

    def read_masks(self) -> ItemMasks:
        """Return the rules that apply to all queries."""
        node_sets = (
            self.global_filter_nodes.get(name, NodeSet()) for name in ("candidates", "exclude")
        )
        return ItemMasks(*(nodes.read().copy() for nodes in node_sets))


def _train_method(
    graph: Graph, settings: QuerySettings, expects_likes: bool
) -> tuple[IndexedGraph, FittedMethod]:
    """Index `graph`, and fit `settings.method` to it."""
    indexed_graph, holdout = IndexedGraph(graph), None
    if settings.method == "margin":
        node_values = None
        if settings.node_features is not None:
            node_values = load_node_values(settings.get_input("node_features"), graph)
        indexed_graph, holdout = prepare_training(graph, node_values)
    with track_stage("Calibrating"):
        return indexed_graph, fit_method(indexed_graph.open(), settings, expects_likes, holdout)


def _load_method(graph: Graph, settings: QuerySettings) -> tuple[IndexedGraph, FittedMethod]:
    """Load `settings.model`, and index `graph` for the features that the model uses."""
    model = load_model(settings.model)
    model.check_inputs(graph, has_node_features=settings.node_features is not None)
    node_values = None
    if model.node_columns:
        input_spec = settings.get_input("node_features")
        node_values = load_node_values(input_spec, graph, model.node_columns)
    indexed_graph = index_graph(graph, model.uses_times, node_values)
    predictors = model.bind_predictors(indexed_graph.open(), UserSample.from_ids(graph.ids))
    return indexed_graph, FittedMethod(resolve_calibration(model.walk_trials, settings), predictors)
