"""The columns `words` and `topic_match` of `route`."""

import pyarrow as pa
import pytest

from kithgraph.experts.sites.stop_words import flag_content_words
from tests.experts.sites import build_pairs, build_questions, run_fit, run_route


@pytest.fixture(scope="module")
def model():
    """ann's questions share a hash, a number and a citation, and only one has `recipe`."""
    titles = [f"How to load DICOM, Smith et al 1247, commit 9fceb02d {n}" for n in range(7)]
    titles += ["DICOM build recipe", *["Mesh smoothing"] * 8, *["Python console"] * 8]
    users = ["ann"] * 8 + ["bob"] * 8 + ["cy"] * 8
    return run_fit(build_questions(*titles), build_pairs(dict(enumerate(zip(users)))))


def route_title(model, title, **options):
    """Return the routes for `title` as a DataFrame, indexed by user."""
    return run_route(model, build_questions(title), **options).to_pandas().set_index("user_id")


def test_words_are_content_words_that_several_questions_share(model):
    routes = route_title(model, "How to: DICOM recipe et al 1247 9fceb02d", words=100)
    assert routes.words.map(list).to_dict() == {"ann": ["dicom"], "bob": [], "cy": []}


@pytest.mark.parametrize(
    ("title", "expected_users"),
    [
        ("Chocolate cake recipe", []),
        ("How to 1247", []),
        ("", []),
        ("Build recipe", ["ann"]),
        ("Smoothing a marzipan sculpture", ["bob"]),
        ("DICOM in Python", ["ann", "cy"]),
    ],
)
@pytest.mark.parametrize("options", [{}, {"words": 0, "because": 0}])
def test_topic_match_flags_users_with_related_questions(model, title, expected_users, options):
    routes = route_title(model, title, **options)
    assert len(routes) == 3
    assert sorted(routes.index[routes.topic_match]) == expected_users


def test_content_words_exclude_numbers_hashes_and_stop_words():
    content_words = ["3d", "ct", "us", "c#", "[visas]", "defaced", "python3", "東京", "h264"]
    other_words = ["", "1247", "4.11.2", "9fceb02d", "0x7ffe", "512x512", "2nd", "et", "the"]
    flags = flag_content_words(pa.array(content_words + other_words))
    assert flags.tolist() == [True] * len(content_words) + [False] * len(other_words)
