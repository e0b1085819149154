"""Choose the protocols that the inputs support, and build each one's training graph and cases."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.types import Int32Array
from kithgraph.errors import UserError
from kithgraph.evaluation.quint import ground_truth, protocols
from kithgraph.evaluation.quint.protocols import FUTURE_LINKS, LabelledQuery
from kithgraph.evaluation.quint.scorers import ScorerFactory
from kithgraph.evaluation.quint.settings import EvaluateQuintSettings
from kithgraph.graphs.edge_ages import compute_edge_ages
from kithgraph.graphs.edge_selection import remove_undirected_edges
from kithgraph.graphs.graph import Graph
from kithgraph.graphs.hashing import hash_ids
from kithgraph.proximity.graph import WalkGraph, open_walk_graph
from kithgraph.proximity.matrices import compute_reciprocity
from kithgraph.proximity.precomputed import index_graph
from kithgraph.proximity.scoring.holdout import RandomHoldout, TemporalHoldout
from kithgraph.proximity.scoring.user_sample import UserSample, draw_users
from kithgraph.proximity.training_data import drop_latest_period, prepare_training

log = logging.getLogger(__name__)


class ProtocolCases(NamedTuple):
    """One protocol's validation and test cases."""

    scorer_factory: ScorerFactory
    """Bound to the protocol's training graph."""
    validation: Iterable[LabelledQuery]
    test: Iterable[LabelledQuery]


def build_protocols(settings: EvaluateQuintSettings, graph: Graph) -> dict[str, ProtocolCases]:
    """Return the cases of each protocol by name. The first is the one that the summary is about."""
    if graph.bipartite and not (settings.groups is None and settings.topics is None):
        raise UserError("--groups and --topics do not apply to a bipartite graph. Leave them out.")
    builder = _ProtocolBuilder(settings, graph)
    protocol_cases = builder.build_future_links() if graph.times and settings.test is None else {}
    protocol_cases |= builder.build_hidden_edges()
    if settings.groups is not None:
        protocol_cases |= builder.build_groups()
    if settings.topics is not None:
        protocol_cases |= builder.build_topics()
    return protocol_cases


def _prepare_scorers(train: Graph) -> ScorerFactory:
    """Return scorers that see only `train`, and that fit `margin` to it as `quint` would."""
    indexed_graph, holdout = prepare_training(train)
    if train.times and not indexed_graph.recency:  # Too few times for `margin`, not for baselines.
        indexed_graph = index_graph(train, uses_times=True)
    return ScorerFactory(indexed_graph.open(), holdout)


class _ProtocolBuilder:
    """Builds the protocols of one graph. All but future links share their users."""

    def __init__(self, settings: EvaluateQuintSettings, graph: Graph) -> None:
        self._settings, self._graph, self._mapped = settings, graph, graph.open()
        self._input_graph = self._full_graph = WalkGraph.from_mapped(self._mapped)
        self._rng = np.random.default_rng(settings.seed)
        self._pool = UserSample.from_ids(self._mapped.ids)
        self._user_count = settings.query_count * 3 // 2
        self._users = self._select_users() if settings.test is None else self._read_test_users()

    def build_future_links(self) -> dict[str, ProtocolCases]:
        """Hide the dated graph's latest period."""
        earlier = drop_latest_period(self._graph, compute_edge_ages(self._graph))
        if earlier is None:
            log.warning("Skipped protocol %s: the graph has too few distinct times.", FUTURE_LINKS)
            return {}
        earlier_graph = open_walk_graph(earlier)
        active = TemporalHoldout(earlier_graph, self._pool, self._input_graph).find_active_users()
        users = draw_users(active, len(active.users), np.random.default_rng(self._settings.seed))
        all_cases = protocols.generate_future_link_cases(
            self._input_graph, earlier_graph, users.users
        )
        cases = list(itertools.islice(all_cases, self._user_count))
        validation, test = cases[: len(cases) // 3], cases[len(cases) // 3 :]
        return {FUTURE_LINKS: ProtocolCases(_prepare_scorers(earlier), validation, test)}

    def build_hidden_edges(self) -> dict[str, ProtocolCases]:
        """Hide random edges, or those of `--test`, with and without feedback."""
        full_graph, has_test = self._full_graph, self._settings.test is not None
        if has_test:
            feedback = suggestions = self._input_scorers
        else:
            feedback = self._hide_edges(1 / 2, hide_reverse=True)
            suggestions = self._hide_edges(1 / 5, compute_reciprocity(full_graph) > 0.5)
        negative_pool = self._build_item_pool() if self._graph.bipartite else self._pool
        protocol_cases = {
            "revealed links": self._split_cases(
                feedback,
                lambda users: protocols.generate_revealed_link_cases(
                    full_graph, feedback.graph, users, self._rng, negative_pool
                ),
            ),
            "feedback": self._split_cases(
                feedback,
                lambda users: protocols.generate_feedback_cases(
                    full_graph, feedback.graph, users, feedback.score_rwr
                ),
            ),
        }
        suggestion_cases = {
            "suggestions": self._split_cases(
                suggestions,
                functools.partial(
                    protocols.generate_suggestion_cases, full_graph, suggestions.graph
                ),
            )
        }
        if has_test or self._graph.bipartite:
            return suggestion_cases | protocol_cases
        return protocol_cases | suggestion_cases

    def build_groups(self) -> dict[str, ProtocolCases]:
        """Rank the members of `--groups`."""
        settings, graph = self._settings, self._input_graph
        groups = ground_truth.read_groups(settings.get_input("groups"), self._mapped, graph)
        splits = protocols.split_by_owner(groups, settings.query_count, self._rng)
        cases = (protocols.generate_group_cases(graph, split, self._rng) for split in splits)
        return {"groups": ProtocolCases(self._input_scorers, *cases)}

    def build_topics(self) -> dict[str, ProtocolCases]:
        """Rank the nodes that have the source's topic in `--topics`."""
        topics = ground_truth.read_topics(self._settings.get_input("topics"), self._mapped)
        scorers = self._input_scorers
        generate_cases = functools.partial(
            protocols.generate_topic_cases, self._input_graph, topics, scorers.score_rwr
        )
        return {
            name: self._split_cases(scorers, functools.partial(generate_cases, has_positives))
            for name, has_positives in (("topic", True), ("topic, negatives only", False))
        }

    @functools.cached_property
    def _input_scorers(self) -> ScorerFactory:
        return _prepare_scorers(self._graph)

    def _select_users(self) -> Int32Array:
        return protocols.sample_users(self._input_graph, self._user_count, self._rng, self._pool)

    def _read_test_users(self) -> Int32Array:
        """Add the edges of `--test` to the full graph, and return a sample of their sources."""
        train = self._input_graph
        test_input = self._settings.get_input("test")
        self._full_graph = ground_truth.add_test_edges(test_input, self._mapped, train)
        has_hidden = np.diff(self._full_graph.out.offsets) > np.diff(train.out.offsets)
        sources = np.flatnonzero(has_hidden[: len(self._mapped.ids)])
        return self._rng.permutation(sources)[: self._user_count].astype(np.int32)

    def _hide_edges(self, fraction: float, hide_reverse: bool) -> ScorerFactory:
        """Return scorers that see no times, and lack a random `fraction` of each user's edges."""
        graph, users = self._input_graph, self._users
        if self._graph.bipartite:  # Tasks find the item neighbours, so they need a sharded graph.
            src, dst = protocols.draw_hidden_edges(graph, users, fraction, self._rng)
            undated = replace(self._graph, times=None)
            return _prepare_scorers(remove_undirected_edges(undated, src, dst))
        train = protocols.hide_edges(graph, users, fraction, hide_reverse, self._rng)
        return ScorerFactory(train, RandomHoldout(train, self._pool))

    def _build_item_pool(self) -> UserSample:
        items = np.arange(self._input_graph.first_target, self._graph.node_count, dtype=np.int32)
        return UserSample(items, hash_ids(self._mapped.target_ids.take(items)))

    def _split_cases(
        self, factory: ScorerFactory, generate: Callable[[Int32Array], Iterable[LabelledQuery]]
    ) -> ProtocolCases:
        """Generate validation cases from a third of the users, and test cases from the others."""
        return ProtocolCases(
            factory, *map(generate, np.split(self._users, [len(self._users) // 3]))
        )
