"""Sampling on a `vllm serve`."""
