"""Speed and memory, each as a ratio against a peer in the same run. docs/benchmarks.md has the method."""
