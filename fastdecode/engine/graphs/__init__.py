"""Captures steps as CUDA graphs or tapes, and checks kernels and graphs before their first use."""
