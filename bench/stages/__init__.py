"""The stages of bench/gpu.py. Each yields rows."""
