"""`--exclude` and `--candidates`: tables of nodes, for all queries or for some.

A row applies to its `query_id`, or else to the queries from its `source`, or else to all. The rows
for all become a bitmap, and the others are joined with the queries. The driver sees only counts.
"""

from collections.abc import Mapping

from kithgraph.errors import UserError
from kithgraph.graphs.graph import Graph
from kithgraph.proximity.settings import QuerySettings
from kithgraph.ranking.filters.id_mismatches import check_rule_ids
from kithgraph.ranking.filters.rule_tables import RuleSet, read_rule_table, split_rules
from kithgraph.runtime.table import Table
from kithgraph.storage.accounting import record_skipped_count
from kithgraph.tables.columns import AbsenceGuard, Column
from kithgraph.tables.id_domains import IdDomain

KEY_COLUMNS = ("query_id", "source")
_KEY_GUARD = AbsenceGuard("each row would apply to every query", alternatives=("query_id",))
_COLUMNS = [
    Column("node", "id"),
    Column("query_id", "id", required=False, blanks="wildcard"),
    Column("source", "id", required=False, blanks="wildcard", guard=_KEY_GUARD),
]


def read_node_filters(
    settings: QuerySettings, graph: Graph, key_domains: Mapping[str, IdDomain]
) -> dict[str, RuleSet]:
    """Return the rules of `--exclude` and `--candidates`, by name, for those that are set.

    `key_domains` has the ids that the columns `query_id` and `source` refer to.
    """
    domains = {"node": graph.target_ids.to_domain(), **key_domains}

    def check_ids(name: str, table: Table) -> None:
        for column_name, domain in (key_domains if name == "candidates" else domains).items():
            check_rule_ids(settings, name, table, column_name, domain)

    filters = {}
    for name in ("exclude", "candidates"):
        is_exclusion = name == "exclude"  # An empty list of exclusions is normal.
        table = read_rule_table(
            settings, name, _COLUMNS, domains, allow_empty=is_exclusion, check_table=check_ids
        )
        if table is None:
            continue
        rules = split_rules(table, "node", graph.target_ids.lookup_indices, KEY_COLUMNS)
        if rules.has_only_unknown_items and not is_exclusion:
            raise UserError(
                f"No `node` of --{name} is a `src` or `dst` of the graph. Use the graph's ids."
            )
        record_skipped_count(name, "rows whose node is not in the graph", rules.unknown_count)
        filters[name] = rules
    return filters
