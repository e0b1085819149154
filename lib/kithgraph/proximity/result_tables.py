"""The schemas and rows of the output tables `rankings`, `queries` and `edits`."""

import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.ragged import RaggedArray, compute_entry_ranks
from kithgraph.arrays.types import Int32Array
from kithgraph.graphs.graph import Graph, MappedGraph
from kithgraph.proximity.batch import DIAGNOSTIC_TYPES, AnswerBatch
from kithgraph.proximity.queries import QueryInputBatch
from kithgraph.proximity.settings import QuintSettings
from kithgraph.tables.dates import TIMESTAMP_TYPE


class ResultSchemas(NamedTuple):
    """The schema of each table; `edits` is written only on request."""

    rankings: pa.Schema
    queries: pa.Schema
    edits: pa.Schema

    @staticmethod
    def from_graph(
        graph: Graph, query_schema: pa.Schema, settings: QuintSettings
    ) -> "ResultSchemas":
        """Return the output schemas for `settings`, `graph` and the queries' id types."""
        query_id_type = query_schema.field("query_id").type
        node_type = graph.target_ids.type
        edit_node_type = node_type if node_type == graph.ids.type else pa.string()
        ranking = {"rank": pa.int32(), "node": node_type, "score": pa.float64()}
        via = {"via": pa.list_(node_type), "via_count": pa.int32()}
        delivery = {}
        if settings.as_of is not None:
            delivery["created_at"] = TIMESTAMP_TYPE
            # Even without --queries, since a later run may give the source another query_id.
            delivery["source"] = query_schema.field("source").type
        if settings.sent is not None:
            delivery["sent_count"] = pa.int32()
        diagnostic_types = pa.string(), pa.float64(), pa.float64(), pa.int64(), pa.int32()
        edit = {"factor": pa.string(), "node": edit_node_type, "value": pa.float64()}
        diagnostics = dict(zip(DIAGNOSTIC_TYPES, diagnostic_types, strict=True))
        tables = ranking | via | delivery, diagnostics, edit
        return ResultSchemas(*(pa.schema({"query_id": query_id_type} | table) for table in tables))


def build_result_batches(
    input_batch: QueryInputBatch,
    answers: AnswerBatch,
    via: tuple[RaggedArray, Int32Array],
    graph: MappedGraph,
    schemas: ResultSchemas,
    as_of: datetime.datetime | None,
) -> dict[str, pa.RecordBatch]:
    """Convert `answers` and `via` to a record batch for each output table, by table name."""
    query_ids, ranked = input_batch.query_ids, answers.rankings
    via_nodes, via_counts = via
    take_ids = graph.target_ids.take
    rankings = [
        query_ids.take(ranked.entry_rows),
        (1 + compute_entry_ranks(ranked.offsets)).astype(np.int32),
        take_ids(ranked.indices),
        ranked.values,
        pa.ListArray.from_arrays(via_nodes.offsets.astype(np.int32), take_ids(via_nodes.values)),
        via_counts,
    ]
    if as_of is not None:
        rankings.append(pa.repeat(pa.scalar(as_of, TIMESTAMP_TYPE), len(ranked.values)))
        rankings.append(input_batch.source_ids.take(ranked.entry_rows))
    if input_batch.history:
        rankings.append(input_batch.history.get_sent_counts(ranked))
    diagnostics = [pa.array(values, from_pandas=True) for values in answers.diagnostics.values()]
    batches = {
        "rankings": pa.record_batch(rankings, schema=schemas.rankings),
        "queries": pa.record_batch([query_ids, *diagnostics], schema=schemas.queries),
    }
    if answers.edits:
        factors = []
        for factor, ids in (("f", graph.target_ids), ("g", graph.ids)):
            vectors = [getattr(edit, factor) for edit in answers.edits]
            entries = RaggedArray.from_rows([vector.nodes for vector in vectors])
            columns = [
                query_ids.take(entries.entry_rows),
                pa.repeat(factor, len(entries.values)),
                ids.take(entries.values).cast(schemas.edits.field("node").type),
                np.concatenate([vector.values for vector in vectors]),
            ]
            factors.append(pa.record_batch(columns, schema=schemas.edits))
        batches["edits"] = pa.concat_batches(factors)
    return batches
