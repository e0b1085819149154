"""From a model and new questions to suggestions: the `route` job, and `Router` for single queries.

The entry points are `job.run_route` and `online.Router`. For both, `preparation` builds a
`batch_router` on the driver, with the user arrays of `users`. It calls `exploration`,
`explanations` and `topic_matches`. `experts/filters` joins the rules to the questions.
"""
