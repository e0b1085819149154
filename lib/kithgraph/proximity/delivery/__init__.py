"""The rules of a recurring job.

`ranker` ranks a batch under the cooldown and the demotion, with `popular_fallback`. `exposure_cap`
then limits the number of lists that each node is in.
"""
