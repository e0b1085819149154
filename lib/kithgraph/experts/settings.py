"""The settings of `fit` and `route`."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, create_model

from kithgraph.settings import Excludes, Requires, Source
from kithgraph.tables.settings import ReadOptions

_GRAPH_INPUTS = ("similarity", "laplacian", "follows")


class TrainingSettings(ReadOptions):
    """The inputs and settings of a model, which `fit` and `evaluate experts` share."""

    questions: Source
    """question_id; any of title, body, tags and text, or a features vector; optionally
    created_at and asker_id."""
    answers: Source
    """question_id and user_id; optionally score and created_at."""
    similarity: Source | None = None
    """A graph of similar users: src, dst and optionally weight. It may be far larger than the
    site."""
    laplacian: Annotated[Source | None, Excludes("similarity")] = None
    """The user graph as a Laplacian, instead of a similarity: row, col and value."""
    follows: Annotated[Source | None, Excludes("similarity", "laplacian")] = None
    """Dated edges, instead of a similarity: src, dst and created_at. Each user is linked to the 50
    with the most similar follows. Only this graph input can be split by time for validation."""
    solver: Literal["factored", "agm", "egm"] = "factored"
    """All reach the same optimum. agm and egm are the paper's; factored is the fastest."""
    lambda1: Annotated[float | None, Requires(*_GRAPH_INPUTS, exempt=(0,))] = Field(None, ge=0)
    """The weight of the graph term. By default chosen on validation; 0.03 where the questions have
    dates and the graph has none; and 0.0001 for the paper's objective."""
    lambda2: float | None = Field(None, gt=0)
    """The weight of the nuclear norm. By default derived from the data."""
    tolerance: float = Field(1e-3, ge=1e-12, lt=1)
    """The certified relative gap to the optimum at which to stop."""
    max_iterations: int = Field(500, ge=1)
    """The solver's iteration limit. A fit that reaches it publishes its model, logs a warning and
    records its gap."""
    max_rank: int = Field(256, ge=1, le=4096)
    """The maximum rank of the factors. The rank grows as needed."""
    max_words: int = Field(50_000, ge=1, le=5_000_000)
    """The maximum vocabulary size. The words in the most questions are kept."""
    max_neighbours: Annotated[
        int, Requires(*_GRAPH_INPUTS, exempt=(0,)), Excludes("users", exempt=(0,))
    ] = Field(100_000, ge=0)
    """The maximum number of users with no answer to model. Those most similar to the answerers are
    selected."""
    tune: Annotated[bool, Requires("objective", values=("routing",))] = True
    """Tune the routing objective's hyperparameters on the last tenth of the questions."""
    rerank: Annotated[bool | None, Requires("objective", values=("routing",), exempt=(False,))] = (
        None
    )
    """Whether to train the reranker. By default it is used if the questions have dates, unless it
    is significantly worse on validation. Without it, scores come from GRMC only."""
    encoder: Annotated[
        str | None,
        Requires("objective", values=("routing",), exempt=("none",)),
        Excludes("rerank", values=(False,), exempt=("none",)),
    ] = Field(None, min_length=1)
    """The reranker's sentence encoder: a Hugging Face model, a directory, or none. By default,
    sites with at least 5,000 answered questions download all-MiniLM-L6-v2, and keep it if it
    improves validation."""

    def get_parameters(self) -> dict[str, Any]:
        """Add the digest of a named encoder's files, which are part of the job's identity."""
        from kithgraph.experts.encoder_files import compute_encoder_digest

        if self.encoder is None or self.encoder == "none":
            return super().get_parameters()
        return super().get_parameters() | {"encoder_sha256": compute_encoder_digest(self.encoder)}


class FitSettings(TrainingSettings):
    """Learn who answers which questions well.

    Example:
        kithgraph fit --questions site/questions --answers site/answers --out out/model
    """

    users: Source | None = None
    """The users to model, as a user_id table. By default the answerers and their neighbours."""
    objective: Literal["routing", "paper"] = "routing"
    """routing ranks all users for a new question; paper is the paper's equation 7 as written."""
    start_from: Source | None = None
    """A previous model with which to warm-start the solver. Its embeddings are reused."""
    checkpoint: str | None = None
    """A checkpoint directory on the driver, from which a killed fit resumes. By default in the
    user's cache directory."""
    checkpoint_seconds: float = Field(60, ge=0)
    """The minimum interval between checkpoints, in seconds."""

    def get_parameters(self) -> dict[str, Any]:
        """Omit the checkpoint options, which never change the model or the job's identity."""
        return {k: v for k, v in super().get_parameters().items() if not k.startswith("checkpoint")}


class RouteSettings(ReadOptions):
    """Suggest who should answer each question, how likely they are to, and why.

    Example:
        kithgraph route --model out/model --questions new.csv --top-k 5 --out out/routes
    """

    accumulating_inputs: ClassVar[frozenset[str]] = frozenset({"sent"})
    repeatable_inputs: ClassVar[frozenset[str]] = frozenset({"exclude"})

    model: Source
    """The output of fit."""
    questions: Source
    """The questions to route, with the columns that fit takes."""
    top_k: int | None = Field(None, ge=1, le=100_000)
    """The number of recommendations per question. By default 10, or all of its candidates."""
    candidates: Source | None = None
    """Rank only these users: question_id and user_id."""
    willing: Annotated[bool, Requires("candidates")] = True
    """Rank candidates by expected answer quality only. Otherwise their probability of answering
    also counts, as it does without candidates."""
    answers: Source | None = None
    """Answers with user_id and created_at. Those newer than the model, and older than a question,
    count as activity. With a question_id, their authors are not suggested for that question."""
    backtest: Annotated[bool, Requires("answers")] = False
    """Route past questions as of when they were asked: each sees only the answers that precede
    it, so users who answered it later can be suggested."""
    exclude: Source | None = None
    """Users who are never suggested: user_id alone, or with a question_id. May be repeated, or be a
    list of tables."""
    sent: Source | None = None
    """Earlier routes, such as a directory of this command's outputs: question_id, user_id and
    created_at. They count against max_load, and no pair is recommended again."""
    active_within: float | None = Field(None, ge=0)
    """Recommend only users who answered within this many days; 0 for no limit. By default 365, but
    no limit with candidates, without dates, or for a model of format 1."""
    min_probability: float | None = Field(None, ge=0, le=1)
    """Drop recommendations whose answer probability is below this value."""
    explore: Annotated[float | None, Excludes("candidates", exempt=(0,))] = Field(None, ge=0, le=1)
    """The fraction of recommendations reserved for users with no answer yet, who are selected
    through the model's graph."""
    max_load: int | None = Field(None, ge=1)
    """The maximum number of questions recommended to one user."""
    load_period: Annotated[Literal["run", "day"], Requires("max_load")] = "run"
    """Whether max_load applies to all questions and sent routes together, or to each UTC day."""
    assign: Annotated[Literal["time", "answers"], Requires("max_load")] = "time"
    """How to allocate users under max_load: time serves earlier questions first; answers maximizes
    the expected number of answers."""
    words: int = Field(3, ge=0, le=100)
    """The number of explanatory words for each recommendation."""
    because: int = Field(3, ge=0, le=100)
    """The number of the user's related past questions to list for each recommendation."""
    rerank: bool = True
    """Use the model's reranker, if it has one. Without it, scores come from GRMC only."""

    @property
    def is_capped_by_day(self) -> bool:
        return bool(self.max_load) and self.load_period == "day"


_ROUTER_INPUTS = "model", "answers", "exclude"
_ROUTER_OPTIONS = "top_k", "active_within", "min_probability", "words", "because", "rerank"
_ROUTER_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in RouteSettings.model_fields.items()
    if name in (*_ROUTER_INPUTS, *_ROUTER_OPTIONS)
}
RouterSettings = create_model(
    "RouterSettings", __base__=ReadOptions, __module__=__name__, **_ROUTER_FIELDS
)
"""The settings of `route` that apply to a single question, which `Router` takes."""
RouterSettings.repeatable_inputs = RouteSettings.repeatable_inputs
