"""The stages of bench/gpu.py, and what runs them. A stage is a function that takes a `Setting` and yields rows.

`process`, `worker`, `setting`, `records` and `machine` import only the standard library at their top, as bench/gpu.py
and bench/report.py do, so the report is written even if torch or fastdecode can't be imported.
"""
