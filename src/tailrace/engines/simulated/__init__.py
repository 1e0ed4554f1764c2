"""Engines as a model of their speed, in virtual time. A sample's length is the same wherever it runs.

- `roofline` is the model, and `prefixes` its cache. `engine` puts it behind the `Engine` interface.
- `simulation` drives the real scheduler with it, with no tokens at all. There, `episodes` stands in for agents.
- `traces` has the lengths, and `counts` reads the numbers in a trace's file.
"""
