"""The users of one run: the model's users, updated from the job's other inputs."""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.types import BoolArray, FloatArray, IntArray
from kithgraph.experts.filters.constraints import (
    aggregate_by_user,
    has_no_question,
    split_constraints,
)
from kithgraph.experts.model import Model
from kithgraph.experts.sites.id_indices import find_id_indices, merge_sorted_ids
from kithgraph.experts.sites.questions import get_created_days
from kithgraph.experts.sites.site import MISSING_INDEX
from kithgraph.graphs.ids import IdIndex, build_id_arrays
from kithgraph.ranking.filters.rule_tables import RuleSet
from kithgraph.runtime.table import Table
from kithgraph.storage.accounting import SkippedRows
from kithgraph.tables.id_domains import widen_ids

log = logging.getLogger(__name__)


class RoutedUsers(NamedTuple):
    """The model extended by candidates and new answerers, and arrays by its user index."""

    model: Model
    ids: IdIndex
    rule_sets: dict[str, RuleSet]
    """By input name."""
    excluded: BoolArray
    last_answer_times: FloatArray
    new_answers: tuple[IntArray, FloatArray]
    """The authors and times of the answers that are newer than the model."""
    skipped: SkippedRows


def prepare_users(model: Model, tables: dict[str, Table], is_backtest: bool) -> RoutedUsers:
    """Add the users in the constraint `tables` to `model`, with their exclusions and activity.

    If `is_backtest`, `last_answer_times` omits the answers that are newer than the model.
    """
    new_answer_rows = _collect_new_answers(tables.get("answers"), model.end_time)
    skipped = SkippedRows()
    candidates = (
        aggregate_by_user(tables["candidates"])["user_id"] if "candidates" in tables else None
    )
    if extra_ids := [
        ids for ids in (candidates, new_answer_rows["user_id"]) if ids is not None and len(ids)
    ]:
        model = model.with_users(merge_sorted_ids(widen_ids(model.user_ids, extra_ids), *extra_ids))
    user_ids = model.user_ids
    if (
        candidates
        and not np.isin(find_id_indices(user_ids, candidates), model.modelled_users).any()
    ):
        log.warning("The model knows none of the user_ids of --candidates.")

    indexed_ids = IdIndex(build_id_arrays(user_ids))
    rule_sets = split_constraints(tables, indexed_ids)
    excluded = np.full(len(user_ids), model.has_fixed_users and candidates is None)
    excluded[model.modelled_users] = False
    if "exclude" in tables:
        excluded[rule_sets["exclude"].collect_global_items()] = True
        skipped["exclude", "exclusions of unknown users"] = rule_sets["exclude"].unknown_count
    if "sent" in tables:
        skipped["sent", "routes to unknown users"] = rule_sets["sent"].unknown_count

    last_answer_times = model.last_answer_times.copy()
    if "answers" in tables:
        answers, end_time = tables["answers"], model.end_time
        unusable_counts = answers.batches.map(
            lambda batch: _count_unusable_answers(batch, is_backtest)
        )
        skipped["answers", "answers with no user or date"] = sum(unusable_counts.collect())
        max_time = end_time if is_backtest and end_time is not None else np.inf
        users, _, days = _unpack_user_totals(aggregate_by_user(answers, max_time), user_ids)
        np.fmax.at(last_answer_times, users[users != MISSING_INDEX], days[users != MISSING_INDEX])
    authors = find_id_indices(user_ids, new_answer_rows["user_id"])
    new_answers = authors, get_created_days(new_answer_rows)
    return RoutedUsers(
        model, indexed_ids, rule_sets, excluded, last_answer_times, new_answers, skipped
    )


def count_routes_per_user(model: Model, sent: Table | None) -> FloatArray:
    """Return the number of rows of `sent` for each user of `model`."""
    route_counts = np.zeros(len(model.user_ids))
    if sent is not None:
        users, counts, _ = _unpack_user_totals(aggregate_by_user(sent), model.user_ids)
        np.add.at(route_counts, users[users != MISSING_INDEX], counts[users != MISSING_INDEX])
    return route_counts


def _collect_new_answers(answers: Table | None, end_time: float | None) -> pa.Table:
    """Collect to the driver the `answers` that have a user and are later than `end_time`."""
    if answers is None or end_time is None:
        return pa.table({"user_id": pa.array([], pa.int64())})
    return answers.filter(
        lambda batch: (get_created_days(batch) > end_time) & _has_user(batch)
    ).to_arrow()


def _count_unusable_answers(answers: pa.RecordBatch, is_backtest: bool) -> int:
    """Count the `answers` with no user, or with neither a date nor a question to exclude."""
    is_blank = np.isnan(get_created_days(answers)) & (has_no_question(answers) | is_backtest)
    return int(np.sum(is_blank | ~_has_user(answers)))


def _has_user(rows: pa.RecordBatch) -> BoolArray:
    """Return a mask of the `rows` that have a user_id."""
    return np.asarray(rows["user_id"].is_valid())


def _unpack_user_totals(
    totals: pa.Table, user_ids: pa.Array
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the user indices, row counts and latest times in a result of `aggregate_by_user`."""
    counts, days = (totals[name].to_numpy() for name in ("count_all", "days_max"))
    return find_id_indices(user_ids, totals["user_id"]), counts, days
