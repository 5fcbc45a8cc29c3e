"""Reads the quantised checkpoints that other libraries write, without expanding their weights. Private."""
