"""Measurements that are too slow or too noisy for the tests. docs/performance.md has commands and results."""
