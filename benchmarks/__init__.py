"""Benchmarks, each run by `./run bench NAME`. docs/performance.md has their methods and figures."""
