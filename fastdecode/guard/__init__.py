"""Checks that a model still is what its reader saw, and that no code is left out. Private."""
