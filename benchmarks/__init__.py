"""Speed measurements. Run them with scripts/benchmark.py."""
