"""The rules that determine which users may be suggested for each question of a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kithgraph.arrays.bitmap import Bitmap, pack_bitmap
from kithgraph.arrays.ragged import compute_group_offsets
from kithgraph.arrays.types import BoolArray, FloatArray, IntArray, to_read_only
from kithgraph.kernels import kernel
from kithgraph.ranking.filters.masks import is_excluded

_NO_TIMES, _NO_OFFSETS = to_read_only(np.zeros(0)), to_read_only(np.zeros(0, np.int64))


class LaterAnswers(NamedTuple):
    """The times of answers that count only for the questions asked after them."""

    offsets: IntArray
    times_by_user: FloatArray
    """User u's times are the ascending `times_by_user[offsets[u]:offsets[u + 1]]`."""
    sorted_times: FloatArray
    """−inf, and then all the times."""

    @staticmethod
    def from_answers(authors: IntArray, times: FloatArray, user_count: int) -> LaterAnswers:
        times_by_user = times[np.lexsort((times, authors))]
        sorted_times = np.append(-np.inf, np.sort(times))
        return LaterAnswers(compute_group_offsets(authors, user_count), times_by_user, sorted_times)

    def find_newest_before(self, times: FloatArray) -> FloatArray:
        """Return the time of the newest answer before each of `times`, or −inf."""
        return np.asarray(self.sorted_times[np.searchsorted(self.sorted_times, times) - 1])


class Eligibility(NamedTuple):
    """Rules that are applied during a search, so that they hold before the top k are selected."""

    excluded: Bitmap
    """The users who are excluded from every question."""
    last_answer_times: FloatArray
    """For each user, in days since 1970; −inf if they have none."""
    askers: IntArray
    active_since: FloatArray
    """For each question: the minimum of `last_answer_times`; −inf for no limit."""
    pair_offsets: IntArray
    pair_users: IntArray
    """Question i excludes the ascending `pair_users[pair_offsets[i]:pair_offsets[i + 1]]`."""
    active_until: float = np.inf
    """The maximum of `last_answer_times`, for every question."""
    asked_at: FloatArray = _NO_TIMES
    """Each question's time, if there are `LaterAnswers`, whose fields follow."""
    later_offsets: IntArray = _NO_OFFSETS
    later_times: FloatArray = _NO_TIMES

    @staticmethod
    def from_askers(user_count: int, askers: IntArray) -> Eligibility:
        """Return the rules that exclude only each question's asker."""
        question_count = len(askers)
        return Eligibility.from_arrays(
            pack_bitmap(np.zeros(user_count, bool)),
            np.zeros(user_count),
            askers,
            np.full(question_count, -np.inf),
            np.zeros(question_count + 1),
            np.zeros(0),
        )

    @staticmethod
    def from_arrays(*arrays: FloatArray) -> Eligibility:
        """Return rules from the field `arrays`, cast to the dtypes that kernels expect."""
        dtypes = np.uint32, np.float64, np.int32, np.float64, np.int64, np.int32
        fields: list[Any] = list(map(to_read_only, arrays, dtypes))
        return Eligibility(*fields)

    def slice_questions(self, start: int, stop: int) -> Eligibility:
        """Return the rules for the questions `start:stop`."""
        return self._replace(
            askers=self.askers[start:stop],
            active_since=self.active_since[start:stop],
            pair_offsets=self.pair_offsets[start : stop + 1],
            asked_at=self.asked_at[start:stop],
        )

    def with_later_answers(self, answers: LaterAnswers, asked_at: FloatArray) -> Eligibility:
        """Return a copy in which each question also sees the `answers` before its `asked_at`."""
        return self._replace(
            asked_at=to_read_only(asked_at),
            later_offsets=to_read_only(answers.offsets, np.int64),
            later_times=to_read_only(answers.times_by_user),
        )

    def select_cold_users(self) -> Eligibility:
        """Return a copy that admits only users with no answer, instead of recently active ones."""
        no_limit = to_read_only(np.full(len(self.askers), -np.inf))
        return self._replace(active_since=no_limit, active_until=-np.inf)

    def exclude_cold_users(self) -> Eligibility:
        """Return a copy that also excludes the users with no answer."""
        return self._replace(active_since=to_read_only(self.active_since.clip(np.finfo(float).min)))

    def exclude_users(self, user_mask: BoolArray) -> Eligibility:
        """Return a copy that also excludes the users in `user_mask` from every question."""
        return self._replace(excluded=to_read_only(self.excluded | pack_bitmap(user_mask)))


@kernel(_nrt=False)
def is_eligible(eligibility: Eligibility, question: int, user: int) -> bool:
    """Return whether `user` may be suggested for `question`."""
    last_answer_time = eligibility.last_answer_times[user]
    if len(eligibility.asked_at):
        offsets = eligibility.later_offsets
        times = eligibility.later_times[offsets[user] : offsets[user + 1]]
        known_count = np.searchsorted(times, eligibility.asked_at[question])
        if known_count > 0:
            last_answer_time = times[known_count - 1]
    if last_answer_time < eligibility.active_since[question]:
        return False
    if last_answer_time > eligibility.active_until:
        return False
    if user == eligibility.askers[question]:
        return False
    start, stop = eligibility.pair_offsets[question], eligibility.pair_offsets[question + 1]
    return not is_excluded(eligibility.excluded, eligibility.pair_users[start:stop], user)


@kernel
def compute_eligible_mask(
    eligibility: Eligibility, questions: IntArray, users: IntArray
) -> BoolArray:
    """Return `is_eligible` for each pair of `questions[i]` and `users[i]`."""
    mask = np.empty(len(users), np.bool_)
    for pair in range(len(users)):
        mask[pair] = is_eligible(eligibility, questions[pair], users[pair])
    return mask
