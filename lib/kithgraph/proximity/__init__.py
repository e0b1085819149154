"""QUINT: rank nodes by personalized PageRank from a source, on a graph edited for each query.

The entry points are `job.run_quint` for the command and `online.Proximity` for single queries.

Core:
- `settings`: the options. `graph`: the types `WalkGraph`, `Query` and `RankOneEdit`.
- `accumulator`: sparse scratch memory for searches and walks. `matrices`: SciPy helpers.
- `recency`: time decay in a dated graph. `precomputed`: what tasks compute once for a graph.
- `training_data`: chooses the held-out edges, by time or at random.
- `model`: what `margin` learns. `fit_job` is the command that trains it; `model_tables` stores it.
- `engine`: runs one query, from its labels to its ranking.
- `prepared`: a graph with its fitted method, from which each task creates an engine.
- `snapshot`: one loaded version of `Proximity`'s inputs, and the workspaces of its threads.

Stages:
1. `candidates/` retrieves the nodes that a source may follow, within an edge budget.
2. `features/` computes link prediction features and followee relevance.
3. `scoring/` learns the edit and ranks. `margin` is the default edit, built on `link_prediction`
   and tuned by `calibration`; `wmw/` has the other edits. `push` is the walk, and `walk_ranking`
   is its stopping rule.
4. `filters/` reads the exclusions, candidates and sent rankings that restrict a ranking.
5. `delivery/` applies the cooldown, the popular fallback and the exposure cap.

Input and output:
- `queries` reads the query table and groups it into batches, which `batch` runs.
- `node_table/` reads `--node-features`, and encodes it into shards.
- `explanations` computes `via`, and `result_tables` builds the output rows.
- `edited_graph` builds the edge table of one query's edited graph.
"""
