"""Tensor parallelism: the process groups of the ranks that share a model. Private."""
