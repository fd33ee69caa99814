"""The commands of `tools/benchmark`, and their workloads."""
