"""Engines that reach an inference server over HTTP: vLLM and SGLang.

A reply that cannot be trusted is an error, never a sample. No error shows a key. A server never serves a mix of
weights, and one that was launched never outlives the driver. Read the files in this order:

- `server`, `events`: starting the engine, and streaming one request.
- `updates`, `model`: the order of the calls for new weights and for sleep, and the check that comes before them.
- `vllm`, `sglang`: each server's routes and messages.
- `link`, `files`: HTTP, and the driver's limit on open files.
- `launcher`, `supervisor`, `inside/`: starting a server, ending its processes, and our code in its own Python.
- `broadcast`, `sender`: a snapshot for a server on another machine.
"""
