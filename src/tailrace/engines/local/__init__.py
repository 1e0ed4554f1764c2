"""The embedded engine: a transformers model that batches continuously in a child process.

`client` runs in the driver and talks in `messages` to `server` in the child. There, `batcher` decides who
is in each step, `model` runs the step through transformers, `cache` attends and `sampler` draws tokens.
"""
