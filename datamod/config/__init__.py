"""Settings: the keys that exist, and reading and checking what a user gave. It reads no data.

`schema/` defines and describes the keys, and `registry` lists each group's options. `hydra/`
composes a config, `parse` turns it into `Settings`, and `rules` checks those for the pipeline.
"""
