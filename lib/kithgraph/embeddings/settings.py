"""The settings of the `embed` command."""

from __future__ import annotations

from pydantic import Field, model_validator

from kithgraph.settings import Source, format_flag
from kithgraph.tables.settings import EdgeReadOptions, ReadOptions


class EmbedSettings(EdgeReadOptions):
    """Compute a vector for each node of a graph and, with --clusters, its community.

    Example:
        kithgraph embed --graph follows.csv --clusters 20 --out out/embeddings
    """

    graph: Source | None = None
    """A prepared graph or a raw edge list. Pass exactly one of the three inputs."""
    similarity: Source | None = None
    """A `src, dst, weight` table."""
    laplacian: Source | None = None
    """A `row, col, value` table."""
    dimensions: int = Field(128, ge=2, le=512)
    """The length of each vector."""
    clusters: int | None = Field(None, ge=1, le=1024)
    """Also partition the nodes into this many communities."""

    @model_validator(mode="after")
    def _check_inputs(self) -> EmbedSettings:
        """Raise ValueError unless there is exactly one input, to which the read options apply."""
        if len(self.get_inputs()) != 1:
            raise ValueError("Pass exactly one of --graph, --similarity and --laplacian.")
        for name in sorted(EdgeReadOptions.model_fields.keys() - ReadOptions.model_fields.keys()):
            if self.graph is None and self.is_set(name):
                raise ValueError(
                    f"{format_flag(name)} applies only with --graph. To select the columns of a "
                    "similarity or a Laplacian, use --columns."
                )
        return self
