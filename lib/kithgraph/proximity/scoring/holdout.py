"""Training labels for the link predictor: edges that a sample of users is not shown.

A dated graph holds out its latest period. Any other graph holds out random edges of each sampled
user, which are left out of that user's profile, so the graph is not copied.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kithgraph.arrays.sorted_search import is_in_sorted
from kithgraph.arrays.types import Int32Array
from kithgraph.proximity.candidates.row_sampling import compute_edge_strengths
from kithgraph.proximity.candidates.search_inputs import SourceProfile, build_source_profile
from kithgraph.proximity.graph import NO_NODES, SparseVector, WalkGraph
from kithgraph.proximity.scoring.user_sample import UserSample, draw_users

_MAX_LIKES = 5
_MAX_SPLITS_PER_USER = 3


class HeldOutEdges(NamedTuple):
    """A user's profile with some edges removed, and the followees to be predicted."""

    profile: SourceProfile
    hidden_followees: Int32Array
    """The prediction targets, ascending."""
    hidden_followers: Int32Array
    """The followers whose edge to the user is also hidden."""


class RandomHoldout(NamedTuple):
    """Hides random edges of the users of `pool`."""

    graph: WalkGraph
    pool: UserSample

    def list_periods(self) -> "list[Holdout]":
        """Return this holdout alone: an undated graph has one period."""
        return [self]

    def draw_splits(
        self, count: int, degree_range: tuple[int, int], with_likes: bool, rng: np.random.Generator
    ) -> Iterator[tuple[HeldOutEdges, np.random.Generator]]:
        """Yield up to `count` splits of users whose out-degree is within `degree_range`.

        Each comes with its user's own random generator. A small graph repeats its users.
        """
        sample = draw_users(self.pool.select_by_degree(self.graph, degree_range), count, rng)
        reciprocity = measure_reciprocity(self.graph, sample.users)
        users = list(zip(sample.users.tolist(), sample.create_generators(), strict=True))
        for user, user_rng in (users * _MAX_SPLITS_PER_USER)[:count]:
            yield hold_out_edges(self.graph, user, with_likes, reciprocity, user_rng), user_rng


class TemporalHoldout(NamedTuple):
    """Hides the edges that `later_graph` has and `graph` lacks. Both have the same node indices."""

    graph: WalkGraph
    pool: UserSample
    later_graph: WalkGraph
    earlier_graphs: tuple[WalkGraph, ...] = ()
    """The graph at the start of each earlier period, newest first."""

    def list_periods(self) -> "list[Holdout]":
        """Return a holdout for this period and for each earlier one, newest first."""
        graphs = (self.later_graph, self.graph, *self.earlier_graphs)
        return [TemporalHoldout(start, self.pool, end) for end, start in itertools.pairwise(graphs)]

    def find_active_users(self, min_new_edges: int = 1) -> UserSample:
        """Return the users who had an edge before the cutoff, and added `min_new_edges` after."""
        users = self.pool.users
        out_degrees = self.graph.get_out_degrees(users)
        has_history = out_degrees + self.graph.transpose().get_out_degrees(users) > 0
        new_edge_counts = self.later_graph.get_out_degrees(users) - out_degrees
        return self.pool.select(has_history & (new_edge_counts >= min_new_edges))

    def draw_splits(
        self, count: int, degree_range: tuple[int, int], with_likes: bool, rng: np.random.Generator
    ) -> Iterator[tuple[HeldOutEdges, np.random.Generator]]:
        """Yield the splits of up to `count` active users, each with its own random generator.

        `degree_range` is ignored: the active users are those who will ask for suggestions.
        """
        graph = self.graph
        sample = draw_users(self.find_active_users(2 if with_likes else 1), count, rng)
        for user, user_rng in zip(sample.users.tolist(), sample.create_generators(), strict=True):
            followees = SparseVector(
                graph.get_followees(user).copy(), compute_edge_strengths(graph.out, user)
            )
            later_followees = self.later_graph.get_followees(user)
            new_followees = later_followees[~is_in_sorted(later_followees, followees.nodes)]
            like_count = min(_MAX_LIKES, len(new_followees) // 2) if with_likes else 0
            is_liked = user_rng.permutation(len(new_followees)) < like_count
            followers = graph.get_followers(user).copy()
            profile = build_source_profile(user, followees, followers, new_followees[is_liked])
            yield HeldOutEdges(profile, new_followees[~is_liked], NO_NODES), user_rng


Holdout = RandomHoldout | TemporalHoldout


def measure_reciprocity(graph: WalkGraph, users: Int32Array) -> float:
    """Return the fraction of the edges from `users` whose reverse edge exists too."""
    if graph.is_undirected:
        return 1.0
    mutual_count = sum(
        int(is_in_sorted(graph.get_followees(user), graph.get_followers(user)).sum())
        for user in users.tolist()
    )
    return mutual_count / max(1, int(graph.get_out_degrees(users).sum()))


def hold_out_edges(
    graph: WalkGraph, user: int, with_likes: bool, reciprocity: float, rng: np.random.Generator
) -> HeldOutEdges:
    """Hide a fifth of the edges of `user`; if `with_likes`, hide half and reveal some as likes.

    A follower is often the best candidate, but not for a user who likes non-followers. So most
    users with likes also lose the reverse edges, and the model learns to distinguish the two cases
    by the likes.

    Where most edges are mutual, a remaining reverse edge leaks the hidden edge. So it stays with
    probability (1 − `reciprocity`) / `reciprocity`: the graph's one-way edges for each mutual one.
    In a symmetric graph none stays.
    """
    followees = SparseVector(graph.get_followees(user), compute_edge_strengths(graph.out, user))
    held_out_count = max(1, len(followees.nodes) // (2 if with_likes else 5))
    order = rng.permutation(len(followees.nodes))
    like_count = min(_MAX_LIKES, held_out_count // 2) if with_likes else 0
    removed = np.sort(followees.nodes[order[:held_out_count]])
    followers = graph.get_followers(user)
    if not (with_likes and rng.random() < 0.75):
        removed = removed[rng.random(held_out_count) * reciprocity >= 1 - reciprocity]
    is_removed = is_in_sorted(followers, removed)
    liked, hidden = (
        np.sort(followees.nodes[indices])
        for indices in (order[:like_count], order[like_count:held_out_count])
    )
    visible_followees = followees.select(np.sort(order[held_out_count:]))
    profile = build_source_profile(user, visible_followees, followers[~is_removed], liked)
    return HeldOutEdges(profile._replace(held_out=hidden), hidden, followers[is_removed])
