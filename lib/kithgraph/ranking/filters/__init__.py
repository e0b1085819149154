"""Exclusions, candidates, earlier suggestions and caps, in terms of queries and items.

A rule is a table row that names an item, for the queries that have its key or else for all.

1. `rule_tables` reads such tables and splits their rows into global and keyed rules.
   `id_mismatches` refuses the ids that would silently match nothing.
2. `rule_join` joins the keyed rules to their queries, in tasks.
3. `masks` tests an item against both kinds inside a top-k search.
4. `sent_history` blocks earlier suggestions during a cooldown, and then demotes repeated ones.
5. `capacity` fills the queries' lists under a cap for each item, in one task and in order of
   arrival. `exposure` does so across tasks, by priority.
"""
