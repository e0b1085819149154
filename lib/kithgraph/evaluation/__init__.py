"""Splits, metrics and baselines for evaluating the methods on the user's data.

Each subpackage is one `evaluate` command, with its entry point in `job`. All of them write the
`metrics` table that `output` declares. `routes` and `suggestions` measure what was really sent, and
share `outcomes` and `outcome_report`.
"""
