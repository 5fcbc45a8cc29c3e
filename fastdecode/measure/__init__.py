"""Timing, memory and bandwidth, for the command line and for bench/. Private."""
