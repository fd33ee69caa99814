"""A seeded differential fuzzer for sdpa_memeff, which `tools/soak` runs.

`cases` draws calls, `inputs` makes their tensors in guarded `memory`, and `calls` makes them through each way in.
`reference` gives the exact results and the errors to expect, `trial` compares, and `workers` runs trials in processes
that may crash or hang.
"""
