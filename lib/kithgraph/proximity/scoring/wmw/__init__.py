"""QUINT's four gradient methods, which minimize the Wilcoxon-Mann-Whitney (WMW) loss.

The entry point is `learner.WmwLearner`. Read `subgraph` for the nodes that an edit may use and
`problem` for the loss, then `basic` for the full edit, and `series` and `rank_one` for the other
three.
"""
