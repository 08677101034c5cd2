"""gptlet beside its rivals, on whatever hardware is at hand. Run `python -m benchmarks`."""
