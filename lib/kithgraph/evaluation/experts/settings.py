"""Settings of the `evaluate experts` command."""

from __future__ import annotations

from pydantic import Field

from kithgraph.experts.settings import TrainingSettings


class EvaluateExpertsSettings(TrainingSettings):
    """Test routing against its baselines on a site's later questions, and write a report.

    Example:
        kithgraph evaluate experts --questions site/questions --answers site/answers --out out/test
    """

    max_questions: int = Field(10_000, ge=10)
    """Test each protocol on at most this many evenly spaced questions."""
    refits: int = Field(2, ge=0)
    """How many times the rolling protocol refits each method during the test period."""
