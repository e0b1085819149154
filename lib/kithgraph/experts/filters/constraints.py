"""The tables that constrain a route: candidates, exclusions, earlier routes and new answers.

Their rows are rules whose key is a question_id and whose item is a user.
The driver receives a row for each user, and the answers that are newer than the model.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kithgraph.arrays.ragged import compute_group_offsets
from kithgraph.arrays.types import BoolArray, IntArray
from kithgraph.experts.settings import RouteSettings
from kithgraph.experts.sites.questions import check_unique_question_ids, get_created_days
from kithgraph.graphs.ids import IdIndex
from kithgraph.ranking.filters.rule_join import NO_MATCHES, RuleMatches, join_rules, match_rules
from kithgraph.ranking.filters.rule_tables import RuleSet, split_rules
from kithgraph.runtime.blocks import Blocks
from kithgraph.runtime.sharing import broadcast
from kithgraph.runtime.table import Table
from kithgraph.storage.accounting import SkippedRows
from kithgraph.storage.file_listing import describe_source

CANDIDATES, EXCLUDED = "candidates", "excluded"
"""Columns beside a question's own, each with a list of user indices in ascending order."""
_NO_ROUTES = pa.schema({"key": pa.int64(), "item": pa.int32()}).empty_table()


class ConstrainedQuestions(NamedTuple):
    """One task's questions, joined with their keyed rules."""

    questions: pa.Table
    """With the columns `EXCLUDED` and, if they were given, `CANDIDATES`."""
    loads: pa.Table
    """This task's counts of earlier routes, in the columns period, item (a user) and count_all."""
    candidate_count: int
    """The number of candidate rows that match one of the questions."""
    skipped: SkippedRows


def aggregate_by_user(table: Table, max_days: float = np.inf) -> pa.Table:
    """Return each user's row count and latest time up to `max_days`: user_id, count_all, days_max.

    A user has one row for each task that holds rows of theirs.
    """

    def select_columns(batch: pa.RecordBatch) -> pa.Table:
        days = get_created_days(batch)
        return pa.table({"user_id": batch["user_id"], "days": pa.array(days, mask=days > max_days)})

    def aggregate_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        if tables := list(map(select_columns, batches)):
            groups = pa.concat_tables(tables).group_by("user_id", use_threads=False)
            yield groups.aggregate([([], "count_all"), ("days", "max")])

    return pa.concat_tables(table.batches.map_partitions(aggregate_partition).collect())


def has_no_question(rows: pa.RecordBatch) -> BoolArray:
    """Return a mask of the `rows` that lack a question_id."""
    if "question_id" not in rows.schema.names:
        return np.ones(len(rows), bool)
    return np.asarray(rows["question_id"].is_null())


def compute_load_periods(rows: pa.RecordBatch | pa.Table, is_capped_by_day: bool) -> IntArray:
    """Return the load period of each of `rows`: its day if `is_capped_by_day`, otherwise 0."""
    return np.asarray(
        np.floor(np.nan_to_num(get_created_days(rows)) * is_capped_by_day).astype(np.int64)
    )


def split_constraints(tables: dict[str, Table], user_ids: IdIndex) -> dict[str, RuleSet]:
    """Return the rules of each of `tables`, with users indexed by `user_ids`."""
    shared_ids = broadcast(user_ids)
    return {
        name: split_rules(
            table,
            "user_id",
            lambda id_array: shared_ids.open().lookup_indices(id_array),
            key_columns=["question_id"],
            extra_columns=["created_at"] if name in ("sent", "answers") else [],
        )
        for name, table in tables.items()
    }


def join_constraints(
    questions: Table, rule_sets: dict[str, RuleSet], min_task_count: int, settings: RouteSettings
) -> Blocks[ConstrainedQuestions]:
    """Partition `questions` by id, and cache each task's questions with their keyed rules."""
    label = describe_source(settings.questions)
    has_candidates = settings.candidates is not None
    is_capped_by_day, is_backtest = settings.is_capped_by_day, settings.backtest

    def attach_rules(task_questions: pa.Table, rules: dict[str, pa.Table]) -> ConstrainedQuestions:
        check_unique_question_ids(task_questions["question_id"], label)
        if is_backtest and "answers" in rules:
            rules = rules | {"answers": _select_earlier_rules(task_questions, rules["answers"])}
        return _attach_rules(task_questions, rules, has_candidates, is_capped_by_day)

    keyed = {name: rules.keyed["question_id"] for name, rules in rule_sets.items() if rules.keyed}
    return join_rules(questions, "question_id", keyed, min_task_count, attach_rules)


def _select_earlier_rules(questions: pa.Table, rules: pa.Table) -> pa.Table:
    """Return the `rules` whose created_at precedes that of their question in `questions`."""
    if not len(questions):  # An empty table may have no created_at.
        return rules
    indices = pc.index_in(rules["key"], questions["key"].combine_chunks())
    return rules.filter(pc.less(rules["created_at"], questions["created_at"].take(indices)))


def _attach_rules(
    questions: pa.Table, rules: dict[str, pa.Table], has_candidates: bool, is_capped_by_day: bool
) -> ConstrainedQuestions:
    """Add the user lists to one task's `questions`. All `rules` but candidates are exclusions."""
    exclusions = {name: match_rules(questions, rows) for name, rows in rules.items()}
    candidates = exclusions.pop("candidates", NO_MATCHES)
    candidate_lists = _build_user_lists([candidates], len(questions))
    excluded_lists = _build_user_lists([NO_MATCHES, *exclusions.values()], len(questions))
    questions = questions.drop_columns("key").append_column(EXCLUDED, excluded_lists)
    if has_candidates:
        questions = questions.append_column(CANDIDATES, candidate_lists)

    loads, repeat_count = _count_loads(rules.get("sent", _NO_ROUTES), is_capped_by_day)
    exclude = exclusions.get("exclude", NO_MATCHES)
    skipped = {
        ("candidates", "candidates for unknown questions"): candidates.unmatched_count,
        ("candidates", "repeated candidates"): len(candidates.items) - len(candidate_lists.values),
        ("exclude", "exclusions for unknown questions"): exclude.unmatched_count,
        ("sent", "repeated routes"): repeat_count,
    }
    return ConstrainedQuestions(questions, loads, len(candidates.items), SkippedRows(skipped))


def _build_user_lists(matches: list[RuleMatches], question_count: int) -> pa.LargeListArray:
    """Return the distinct users that `matches` give to each question, in ascending order."""
    pairs = np.unique(
        np.concatenate([match.query_indices << 32 | match.items for match in matches])
    )
    offsets = compute_group_offsets(pairs >> 32, question_count)
    return pa.LargeListArray.from_arrays(offsets, pairs.astype(np.int32))


def _count_loads(sent: pa.Table, is_capped_by_day: bool) -> tuple[pa.Table, int]:
    """Return the distinct routes in `sent` by period and user, and the number of repeats."""
    sent = sent.append_column("period", pa.array(compute_load_periods(sent, is_capped_by_day)))
    distinct = sent.group_by(["key", "item", "period"], use_threads=False).aggregate([])
    loads = distinct.group_by(["period", "item"], use_threads=False).aggregate([([], "count_all")])
    return loads, len(sent) - len(distinct)
