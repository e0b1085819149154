"""The command registry: each command's settings class and entry point."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kithgraph.runtime.job_context import open_job_context
from kithgraph.runtime.result_resources import run_pending_cleanups

if TYPE_CHECKING:
    from kithgraph.result import Result
    from kithgraph.settings import Settings
    from kithgraph.storage.stored import Stored


class Command(NamedTuple):
    """A command. Its import paths are resolved lazily, so it imports only what it needs."""

    name: str
    settings_class_path: str
    entry_point_path: str
    uses_graphframes: bool = False
    table_columns: str = ""
    """If the Python function returns one table, and not a `Result`: the table's main columns."""
    result_contents: str = ""
    """Otherwise, the rest of the docstring's sentence "Returns a `Result` …"."""
    positional_inputs: tuple[str, ...] = ()
    """The optional inputs that the Python function takes by position, after the required ones."""

    @property
    def function_name(self) -> str:
        return self.name.replace(" ", "_").replace("-", "_")

    @property
    def settings_class(self) -> type[Settings]:
        settings_class: type[Settings] = pkgutil.resolve_name(
            f"kithgraph.{self.settings_class_path}"
        )
        return settings_class

    def request_jars(self) -> None:
        """Request the GraphFrames jars if the command uses them. Call before Spark starts."""
        if self.uses_graphframes:
            from kithgraph.runtime.jars import request_graphframes

            request_graphframes()

    def compute(self, options: Mapping[str, Any]) -> Result:
        """Validate `options`, run the command and return its result, without publishing it."""
        from kithgraph.runtime.lazy_results import compute_lazy_result

        self.request_jars()
        return compute_lazy_result(
            lambda: self._run(self.settings_class.from_options(options)), options
        )

    def publish(self, settings: Settings, out: str, overwrite: bool = False) -> Stored | Result:
        """Run the command and write to `out`, unless `out` already holds the same job's result.

        An estimate is returned as a `Result`, and `out` is not modified.
        """
        from kithgraph.storage.atomic_publish import publish_result

        self.request_jars()
        with open_job_context() as context, context.cleanup:
            run_pending_cleanups()
            if getattr(settings, "estimate", False):
                return self._run(settings)
            return publish_result(
                out,
                command=self.name,
                parameters=settings.get_parameters(),
                inputs=settings.get_inputs(),
                compute=lambda: self._run(settings),
                overwrite=overwrite,
                accumulating=settings.accumulating_inputs,
            )

    def _run(self, settings: Settings) -> Result:
        """Call the entry point with `settings`, and tag its result with the command's name."""
        result: Result = pkgutil.resolve_name(f"kithgraph.{self.entry_point_path}")(settings)
        return replace(result, command=self.name)


_EVALUATION_CONTENTS = 'with `metrics`, and the HTML report at `files["report.html"]`'

COMMANDS = {
    command.name: command
    for command in (
        Command(
            "graph",
            "graphs.settings:GraphSettings",
            "graphs.job:run_graph",
            result_contents="to pass as `graph` to several calls",
        ),
        Command(
            "similarity",
            "follow_similarity.settings:SimilaritySettings",
            "follow_similarity.job:run_similarity",
            table_columns="src, dst, weight",
        ),
        Command(
            "laplacian",
            "follow_similarity.settings:LaplacianSettings",
            "follow_similarity.laplacian:run_laplacian",
            table_columns="row, col, value",
        ),
        Command(
            "embed",
            "embeddings.settings:EmbedSettings",
            "embeddings.job:run_embed",
            table_columns="user_id, embedding",
            positional_inputs=("graph",),
        ),
        Command(
            "stackexchange",
            "stack_exchange.settings:StackExchangeSettings",
            "stack_exchange.job:run_stack_exchange",
            result_contents="with `questions`, `answers` and `follows`",
        ),
        Command(
            "fit",
            "experts.settings:FitSettings",
            "experts.fitting.job:run_fit",
            result_contents="to pass to `route` as `model`",
        ),
        Command(
            "route",
            "experts.settings:RouteSettings",
            "experts.routing.job:run_route",
            table_columns="question_id, rank, user_id, score, probability, …",
        ),
        Command(
            "fit-quint",
            "proximity.settings:FitQuintSettings",
            "proximity.fit_job:run_fit_quint",
            result_contents="to pass to `quint` or `Proximity` as `model`",
        ),
        Command(
            "quint",
            "proximity.settings:QuintSettings",
            "proximity.job:run_quint",
            result_contents="with `rankings`, `queries` and, on request, `edits`",
            positional_inputs=("queries",),
        ),
        Command(
            "components",
            "graph_algorithms.settings:ComponentsSettings",
            "graph_algorithms.components:run_components",
            table_columns="user_id, component, size",
            uses_graphframes=True,
        ),
        Command(
            "expertsrank",
            "graph_algorithms.settings:ExpertsRankSettings",
            "graph_algorithms.experts_rank:run_experts_rank",
            table_columns="user_id, score",
            uses_graphframes=True,
        ),
        Command(
            "evaluate experts",
            "evaluation.experts.settings:EvaluateExpertsSettings",
            "evaluation.experts.job:run_evaluate_experts",
            result_contents=_EVALUATION_CONTENTS,
        ),
        Command(
            "evaluate quint",
            "evaluation.quint.settings:EvaluateQuintSettings",
            "evaluation.quint.job:run_evaluate_quint",
            result_contents=_EVALUATION_CONTENTS,
        ),
        Command(
            "evaluate routes",
            "evaluation.routes.settings:EvaluateRoutesSettings",
            "evaluation.routes.job:run_evaluate_routes",
            result_contents=_EVALUATION_CONTENTS,
        ),
        Command(
            "evaluate suggestions",
            "evaluation.suggestions.settings:EvaluateSuggestionsSettings",
            "evaluation.suggestions.job:run_evaluate_suggestions",
            result_contents=_EVALUATION_CONTENTS,
        ),
        Command(
            "generate graph",
            "synthetic.settings:GenerateGraphSettings",
            "synthetic.graphs:run_generate_graph",
            table_columns="src, dst",
        ),
        Command(
            "generate community",
            "synthetic.settings:GenerateCommunitySettings",
            "synthetic.communities:run_generate_community",
            result_contents="with `questions`, `answers`, `follows` and `new_questions`",
        ),
        Command(
            "generate queries",
            "synthetic.settings:GenerateQueriesSettings",
            "synthetic.queries:run_generate_queries",
            table_columns="query_id, source, positives, negatives",
        ),
    )
}
