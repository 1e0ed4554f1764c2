"""The local engine: a transformers model that batches continuously in a child process.

A sample's tokens depend on its seed alone: not on its batch, the cache or drafts. Read in this order:

- `client` runs in the driver, and talks in `messages` to `server` in the child.
- `batcher` decides who is in each step. `cache` gives out the pages, `drafts` guesses tokens as far as
  `costs` says that it pays, and `sampler` draws them.
- `runner` runs a step: `model` through transformers, with `attention` over the pages and any `lora` adapter.
- The fast paths: `llama` and `linear` on a CPU, `graphs` and `kernel` on CUDA.
"""
