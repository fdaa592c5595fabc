"""Speed and accuracy benchmarks against the baselines and peers."""
