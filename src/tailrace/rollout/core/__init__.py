"""The scheduler: events in, commands out. It does no I/O, reads no clock and knows lengths, never tokens.

Which groups form a batch follows from their verdicts alone, and a policy decides only where and when turns run.
A *shell* drives it: `runtime` for engines, or the simulator. Read `records` (what all of it shares), `batching`
(which groups form each batch), `scheduler` (events and commands), then `policies/` with `lengths`.
"""
