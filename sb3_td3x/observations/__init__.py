"""Observations: their parts, the policy's normaliser, and the statistics of wrappers around the env."""
