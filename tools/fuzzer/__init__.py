"""A seeded differential fuzzer for sdpa_memeff, which `tools/soak` runs.

`drawing` draws `cases`, `inputs` and `cache` make their tensors in guarded `memory`, and `calls` makes them through
each way in. `reference` gives the exact results and the errors to expect, `invariance` computes rows again in other
company, `trial` compares, and `workers` runs trials in processes that may crash or hang.
"""
