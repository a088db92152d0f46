"""Benchmarks against stock `vllm serve`. docs/performance.md has their method and figures."""
