"""Benchmarks. Each module runs as `python -m benchmarks.NAME`, and reports ratios to peers timed in the same run."""
