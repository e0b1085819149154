"""Expert routing from Python, one question at a time, with no Spark session."""

from __future__ import annotations

import datetime
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kithgraph.arrays.types import Int32Array
from kithgraph.errors import UserError
from kithgraph.experts.filters.constraints import EXCLUDED
from kithgraph.experts.routing.batch_router import BatchRouter
from kithgraph.experts.routing.preparation import prepare_routing
from kithgraph.experts.settings import RouterSettings, RouteSettings
from kithgraph.experts.sites.questions import QUESTION_COLUMNS
from kithgraph.ranking.filters.id_mismatches import MismatchIndex
from kithgraph.runtime.job_context import open_job_context
from kithgraph.settings import Settings
from kithgraph.storage.reloading import Reloader
from kithgraph.tables.python_ids import convert_ids
from kithgraph.tables.python_values import convert_value

Id = int | str

_COLUMNS_BY_NAME = {column.name: column for column in QUESTION_COLUMNS}
_RESULT_COLUMNS = "user_id", "score", "probability", "words", "because", "topic_match"
_NO_QUESTIONS = pa.table({name: pa.array([], pa.string()) for name in _COLUMNS_BY_NAME})


class Experts(NamedTuple):
    """One question's recommendations, best first, with the values that `route` would write."""

    user_ids: list[Id]
    scores: list[float]
    probabilities: list[float | None]
    """The probability that each user answers; None if the model has no calibration."""
    words: list[list[str]]
    """For each user, the question's words that distinguish their past questions."""
    because: list[list[Id] | None]
    """For each user, the ids of their related past questions; None for a model of format 1."""
    topic_matches: list[bool | None]
    """Whether each user's past questions are related to this one; None for a model of format 1."""


class Router:
    """A model, loaded and indexed once, that routes single questions. Threads may share it.

    It takes the settings of `route` that apply to one question.

    Example:
        Router("out/model").query(title="Trains from Oslo to Bergen", top_k=5).user_ids
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        router_settings = RouterSettings.from_options({"model": model, **settings})
        self._reloader = Reloader(router_settings, lambda: _load_state(router_settings))

    def reload(self) -> bool:
        """Load the current version of the model and the tables, while queries continue.

        Return False, and load nothing, if every input is a path whose files are unchanged. After an
        error, queries still use the previous version.
        """
        return self._reloader.reload()

    def query(
        self,
        title: str | None = None,
        body: str | None = None,
        tags: str | Iterable[str] | None = None,
        *,
        features: Iterable[float] | None = None,
        asker_id: Id | None = None,
        created_at: datetime.date | str | None = None,
        top_k: int | None = None,
        exclude: Iterable[Id] = (),
    ) -> Experts:
        """Rank the users who should answer one question, or who know about a topic.

        Args:
            title: The question's title, or a topic.
            body: Its text, which may be HTML.
            tags: A list of tags, or a delimited string such as "visas,norway".
            features: Its vector, for a model that was fitted on vectors instead of text.
            asker_id: The asker, who is never recommended.
            created_at: When it was asked, in UTC unless it has a time zone. By default it follows
                the newest known answer.
            top_k: The number of users. By default the router's, or 10.
            exclude: More users who are not recommended, for this query alone.

        Raises:
            UserError: If an argument is invalid, or the question has no content.
        """
        state = self._reloader.current
        values = {"title": title, "body": body, "tags": tags, "features": features}
        _check_content(values, state.router.vocabulary.is_text)
        return state.route_question(values | {"created_at": created_at}, asker_id, top_k, exclude)


class _RouterState(NamedTuple):
    """Everything that a query reads."""

    router: BatchRouter
    mismatch_index: MismatchIndex

    def route_question(
        self, values: dict[str, Any], asker_id: Id | None, top_k: int | None, exclude: Iterable[Id]
    ) -> Experts:
        """Route the question whose columns have `values`, as a table of one row."""
        router = self.router
        if top_k is not None:
            top_k = dict(RouterSettings.from_options({"model": None, "top_k": top_k}))["top_k"]
            router = replace(router, rules=router.rules._replace(top_k=top_k))
        columns = {
            name: convert_value(value, _COLUMNS_BY_NAME[name])
            for name, value in values.items()
            if value is not None
        }
        asker_ids, _ = self._find_users(asker_id, "asker_id")
        if len(asker_ids) != 1:
            raise UserError(f"`asker_id` must be one id, not {len(asker_ids)}.")
        _, excluded_users = self._find_users(exclude, "exclude")
        columns |= {
            "question_id": pa.nulls(1, pa.int64()),
            "asker_id": asker_ids,
            EXCLUDED: pa.ListArray.from_arrays([0, len(excluded_users)], excluded_users),
        }
        [rows] = router.route(pa.table(columns))
        return Experts(*(rows[name].to_pylist() for name in _RESULT_COLUMNS))

    def _find_users(self, values: Any, parameter: str) -> tuple[pa.Array, Int32Array]:
        """Return the ids `values`, and the distinct indices of the known ones, ascending."""
        ids = convert_ids(values, self.router.user_ids.type, parameter)
        if ids.null_count == len(ids):
            return pa.nulls(len(ids), self.router.user_ids.type), np.zeros(0, np.int32)
        users = self.router.user_ids.lookup_indices(ids)
        if np.count_nonzero(users < 0) > ids.null_count:
            self.mismatch_index.check_unknown_ids(ids.filter(users < 0), parameter)
        return ids, np.unique(users[users >= 0])


def _load_state(settings: Settings) -> _RouterState:
    """Load the inputs of `settings` into memory, and run one query to load every kernel."""
    route_settings = RouteSettings.from_options(dict(settings) | {"questions": _NO_QUESTIONS})
    with open_job_context() as job, job.cleanup:
        router, users, _, _ = prepare_routing(route_settings)
    if "exclude" in users.rule_sets and users.rule_sets["exclude"].keyed:
        raise UserError(
            "The table `exclude` has a `question_id`, and single queries have none. "
            "Pass a question's own exclusions to `query`."
        )
    state = _RouterState(router, MismatchIndex(router.user_ids, "model"))
    content: dict[str, Any] = {"title": "a"} if router.vocabulary.is_text else {"features": []}
    state.route_question(content, None, None, ())
    return state


def _check_content(values: dict[str, Any], is_text: bool) -> None:
    """Raise UserError unless `values` has the kind of content that the model was fitted on."""
    names = ["title", "body", "tags"] if is_text else ["features"]
    if all(values[name] is None for name in names):
        raise UserError(
            f"Pass {' or '.join(f'`{name}`' for name in names)}: the model was fitted on "
            f"{'text' if is_text else 'vectors'}."
        )
