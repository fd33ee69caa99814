"""Compares every architecture of transformers on attn_implementation="sdpa_memeff" with "eager"."""
