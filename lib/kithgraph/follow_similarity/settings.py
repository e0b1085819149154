"""Settings of the `similarity` and `laplacian` commands."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from kithgraph.settings import Excludes, Requires, Source
from kithgraph.tables.settings import EdgeReadOptions, ReadOptions

MAX_TOP_K = 100_000

MeasureName = Literal["jaccard", "cosine", "overlap", "weighted-jaccard"]


class SimilaritySettings(EdgeReadOptions):
    """Compute the similarity of users' follow sets. By default, score each linked pair once.

    Example:
        kithgraph similarity --graph follows.csv --top-k 20 --out out/similarity
    """

    graph: Source
    """A prepared graph or a raw edge list."""
    top_k: int | None = Field(None, ge=1, le=MAX_TOP_K)
    """Output each user's K most similar users, linked or not."""
    pairs: Annotated[Source | None, Excludes("top_k")] = None
    """Score every row of this `src, dst` table, zeros included."""
    friendship: Annotated[bool, Excludes("top_k", "pairs")] = False
    """Output each linked pair with weight 1."""
    users: Source | None = None
    """A `user_id` table that restricts both ends. Follow sets still come from the whole graph."""
    sources: Source | None = None
    """A `user_id` table of the users to find neighbours for."""
    candidates: Source | None = None
    """A `user_id` table of the users who are eligible as neighbours."""
    measure: Annotated[MeasureName, Excludes("friendship")] = "jaccard"
    """Divide the shared count by the union's size, the sizes' geometric mean, or the smaller; or
    take Σ min / Σ max of the edge weights."""
    sets: Literal["followees", "followers"] = "followees"
    """Compare users by their sets of followees or of followers."""
    min_similarity: Annotated[float, Excludes("friendship")] = Field(0, ge=0, le=1)
    """Drop pairs with a weight below this value. Pairs that cannot reach it are not scored."""
    min_shared: Annotated[int, Excludes("friendship")] = Field(0, ge=0, le=2**31 - 1)
    """Drop pairs with fewer accounts in common than this, before the top k is taken."""
    min_degree: int = Field(0, ge=0)
    """Exclude users whose set has fewer items than this."""
    max_degree: int | None = Field(None, ge=1)
    """Exclude users whose set has more items than this."""
    max_popularity: int | None = Field(None, ge=1)
    """Drop from every set the accounts that are in more sets than this."""
    approximate: Annotated[
        bool, Requires("top_k"), Excludes("measure", values=("weighted-jaccard",))
    ] = False
    """Search faster, for a recall of at least 0.9 in each class of set size. Weights stay exact."""
    budget: Annotated[int | None, Requires("approximate")] = Field(None, ge=8)
    """A fixed, approximate limit on each user's reads of long posting lists. By default it grows
    with the set's size, and is raised until a sample reaches the recall."""
    estimate: bool = False
    """Report the estimated work, memory, disk space and largest hubs, without running."""


class LaplacianSettings(ReadOptions):
    """Write the Laplacian of a similarity table, symmetrized by the maximum weight.

    Example:
        kithgraph laplacian --similarity out/similarity --out out/laplacian
    """

    similarity: Source
    """A `src, dst, weight` table."""
    normalized: bool = False
    """Write I − D^-½ W D^-½ instead of D − W."""
