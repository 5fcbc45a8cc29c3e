"""Reads and writes checkpoints: other libraries' quantised formats, our own, and one rank's part. Private."""
