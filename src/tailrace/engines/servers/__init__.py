"""Engines that reach an inference server over HTTP."""
