"""The `similarity` command: plan the work, log its estimated cost, then run it."""

import logging

from kithgraph.errors import UserError
from kithgraph.follow_similarity.coverage import UserCoverage
from kithgraph.follow_similarity.linked_plan import plan_linked_pairs
from kithgraph.follow_similarity.pairs_plan import plan_input_pairs
from kithgraph.follow_similarity.planning import build_cost_estimate, format_cost_estimate
from kithgraph.follow_similarity.selection import build_comparison
from kithgraph.follow_similarity.settings import SimilaritySettings
from kithgraph.follow_similarity.top_k_plan import plan_top_k
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.loading import load_graph
from kithgraph.result import Result
from kithgraph.runtime.progress import track_stage
from kithgraph.runtime.shared_scratch import get_shared_scratch
from kithgraph.runtime.table import Table
from kithgraph.tables.columns import Column
from kithgraph.tables.reader import open_table

log = logging.getLogger(__name__)


def run_similarity(settings: SimilaritySettings) -> Result:
    """Return the similarity table or, with `settings.estimate`, only its cost estimate."""
    # The small tables are opened before the graph, so that an invalid file fails early.
    pair_columns = [Column("src", "id"), Column("dst", "id")]
    open_pairs = (
        None if settings.pairs is None else open_table(settings.get_input("pairs"), pair_columns)
    )
    open_lists = {
        name: open_table(settings.get_input(name), [Column("user_id", "id")])
        for name in ("users", "sources", "candidates")
        if name in settings.get_inputs()
    }
    graph = load_graph(
        settings.get_input("graph"), uses_weights=settings.measure == "weighted-jaccard"
    )
    facts = _validate_graph(settings, graph)
    compared_ids = graph.target_ids if settings.sets == "followers" else graph.ids
    id_domains = dict.fromkeys(["src", "dst", "user_id"], compared_ids.to_domain())
    pairs = None if open_pairs is None else open_pairs.read_rows(id_domains, allow_empty=True)
    user_tables: dict[str, Table] = {
        name: table.read_rows(id_domains, allow_empty=name == "sources")
        for name, table in open_lists.items()
    }
    with track_stage("Planning"):
        comparison, statistics = build_comparison(settings, graph, user_tables)
        if settings.top_k is not None:
            plan = plan_top_k(comparison, statistics, settings)
        elif pairs is not None:
            plan = plan_input_pairs(comparison, pairs, settings.min_degree)
        else:
            plan = plan_linked_pairs(comparison, statistics.node_buckets, settings.friendship)
    cost = build_cost_estimate(comparison, statistics, plan)
    if settings.estimate:
        return Result({}, {"estimate": cost, "summary": format_cost_estimate(cost)})
    log.info(format_cost_estimate(cost))
    table, run_facts = plan.run()
    each_pair_once = settings.top_k is None and settings.pairs is None
    facts |= {**run_facts, "each_pair_once": each_pair_once, "estimate": cost}
    if settings.pairs is not None:
        return Result({"": table}, facts)
    coverage = UserCoverage(compared_ids, get_shared_scratch())
    return Result({"": table}, facts, observers={"": coverage})


def _validate_graph(settings: SimilaritySettings, graph: Graph) -> dict[str, object]:
    """Raise `UserError` if `graph` does not support `settings`. Return facts on unused weights."""
    if graph.bipartite and settings.top_k is None and settings.pairs is None:
        raise UserError(
            "The graph is bipartite, so no two nodes of one side are linked. Pass --top-k or "
            "--pairs; or --no-bipartite, if src and dst are the same kind of thing."
        )
    uses_weights = settings.measure == "weighted-jaccard"
    if uses_weights and not graph.weighted:
        raise UserError("--measure weighted-jaccard needs edge weights. Name them with --weight.")
    if uses_weights and graph.negative_weight_count:
        raise UserError(
            "--measure weighted-jaccard cannot use negative weights, and the graph has "
            f"{graph.negative_weight_count:,}. Remove those edges, or ignore the weights: use "
            "another --measure, with --weight none for an edge list."
        )
    if graph.weighted and not uses_weights:
        return {"edge_weights": "not used; only --measure weighted-jaccard uses them"}
    return {}
