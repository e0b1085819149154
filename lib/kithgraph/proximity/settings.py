"""The settings of the `fit-quint` and `quint` commands, and of `Proximity`."""

import datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from kithgraph.errors import UserError
from kithgraph.settings import Accepts, Excludes, Requires, Source
from kithgraph.tables.settings import EdgeReadOptions

Method = Literal["margin", "rwr", "localized", "rank-one", "taylor", "basic"]

_MARGIN_ONLY = Requires("method", values=("margin",))
_WMW_ONLY = Requires("method", values=("localized", "rank-one", "taylor", "basic"))
_WITH_QUERIES = Requires("queries")
"""Labels come from `quint --queries`. `Proximity` has no such setting: each call passes labels."""

MAX_LABELS = 2_000
DEFAULT_WORK_LIMIT = 20_000_000
WORK_LIMIT_WITH_TOLERANCE = 2_000_000_000


class FitQuintSettings(EdgeReadOptions):
    """Train and store the model with which `quint --model` scores this graph or a later one.

    Example:
        kithgraph fit-quint --graph out/graph --out out/quint-model
    """

    graph: Source
    """A prepared graph or a raw edge list."""
    node_features: Source | None = None
    """A table of `node` and numeric, categorical or vector columns to learn from. `quint --model`
    then needs a table with the same columns."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The random seed for the edges that training holds out."""


class QuerySettings(EdgeReadOptions):
    """The query settings that the batch job and single queries share."""

    repeatable_inputs: ClassVar[frozenset[str]] = frozenset({"exclude"})

    graph: Source
    """A prepared graph or a raw edge list."""
    candidates: Source | None = None
    """Rank only these nodes: a table of `node` for all queries, or keyed by `source` or
    `query_id`."""
    exclude: Source | None = None
    """Never rank these nodes or list them in `via`: a table of `node` for all queries, or keyed by
    `source` or `query_id`. May be repeated, or be a list of tables."""
    model: Annotated[Source | None, _MARGIN_ONLY] = None
    """The output of `fit-quint`, for this graph or an earlier one. By default the same model is
    trained first."""
    node_features: Annotated[Source | None, _MARGIN_ONLY] = None
    """A table of `node` and numeric, categorical or vector columns for margin to learn from. In a
    bipartite graph, an optional column `side` is src or dst (the default)."""
    method: Method = "margin"
    """The method that edits the graph from feedback. rwr (personalized PageRank) ignores feedback;
    the last four are QUINT's gradient methods, which minimize the WMW loss."""
    top_k: int = Field(20, ge=1, le=1_000_000)
    """The number of nodes to rank for each query."""
    keep_neighbours: bool = False
    """Also rank the nodes that the source already follows."""
    restart_probability: float | None = Field(None, ge=0.001, lt=1)
    """The probability that the walk restarts at the source at each step. By default margin
    calibrates it on the graph, with the walk's depth, and the other methods use 0.5."""
    lookalike_share: Annotated[float | None, _MARGIN_ONLY] = Field(None, ge=0, le=0.99)
    """The fraction of the source's edge weight that margin assigns to predicted edges, such as the
    followees of similar users. By default it is calibrated on the graph."""
    tolerance: float | None = Field(None, gt=0, lt=1)
    """Push while a node's residual exceeds this times its out-degree. By default the walk stops
    when its top k are stable."""
    work_limit: int | None = Field(None, ge=1, le=10**15)
    """The maximum number of edges that one query's walk reads: by default 20 million, or 2 billion
    with a tolerance."""
    hard: Annotated[bool, _WITH_QUERIES] = False
    """Strengthen the edit until every positive outscores every negative."""
    taylor_order: Annotated[int, Requires("method", values=("taylor",)), _WITH_QUERIES] = Field(
        2, ge=1, le=1000
    )
    """The order of the Neumann series in the taylor method."""
    loss_width: Annotated[float, _WMW_ONLY, _WITH_QUERIES] = Field(0.001, ge=1e-12)
    """The width b of the Wilcoxon-Mann-Whitney (WMW) ranking loss."""
    edit_penalty: Annotated[float, _WMW_ONLY, _WITH_QUERIES] = Field(1.0, gt=0)
    """The regularization weight λ on the edit's squared norm."""
    seed: Annotated[int, _MARGIN_ONLY, Excludes("model")] = Field(0, ge=0, lt=2**32)
    """The random seed for the edges that calibration holds out."""


class QuintSettings(QuerySettings):
    """Rank the nodes closest to each query's source, using its liked and disliked nodes.

    Example:
        kithgraph quint --graph out/graph --queries queries.parquet --out out/quint
    """

    accumulating_inputs: ClassVar[frozenset[str]] = frozenset({"sent"})

    queries: Source | None = None
    """A table of `query_id` and `source`, with list columns `positives` and `negatives` or one
    `node` and `label` per row. By default there is one query for every user."""
    sent: Source | None = None
    """Earlier rankings: a table of `query_id` or `source`, `node` and `created_at`, or a directory
    of outputs, which may be empty and may hold --out. Needs --as-of."""
    edits: bool = False
    """Also write the factors f and g of each query's learned edit."""
    as_of: Annotated[datetime.datetime | None, Accepts(str | datetime.date)] = None
    """The run's time, such as 2027-01-05 or 2027-01-05T02:00+01:00, written to `rankings` as
    `created_at`. The default zone is UTC."""
    cooldown: Annotated[float, Requires("sent")] = Field(7, ge=0, le=36_500)
    """The number of days for which a sent node is not ranked again for its source. After that, it
    ranks lower if it was sent on several days."""
    max_exposure: int | None = Field(None, ge=1, le=10**12)
    """The maximum number of this run's lists that one node may be in. Lists are refilled with the
    next best nodes."""
    popular_fallback: bool = False
    """Give recently popular nodes, with the status `popular`, to a source that follows no node and
    would get an empty list."""

    @field_validator("as_of", mode="before")
    @classmethod
    def _parse_as_of(cls, value: Any) -> Any:
        from kithgraph.tables.dates import parse_time  # Arrow is slow to import.

        return None if value is None else parse_time(value)

    @model_validator(mode="after")
    def _check_sent_has_as_of(self) -> "QuintSettings":
        if self.sent is not None and self.as_of is None:
            raise ValueError("--sent needs the run's time. Pass --as-of, as in --as-of 2027-01-05.")
        return self


def check_edits_supported(settings: QuerySettings, is_bipartite: bool) -> None:
    """Raise `UserError` if the method's edits would mix ids of both sides of a bipartite graph."""
    if is_bipartite and settings.method not in ("margin", "rwr"):
        raise UserError(
            f"{settings.method} edits both sides of a bipartite graph, whose ids one `node` column "
            "cannot distinguish. Omit --edits, or use --method margin."
        )
