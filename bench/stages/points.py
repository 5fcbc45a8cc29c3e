"""The few cases of the microbenchmarks that a GPU run has time to check and to measure."""

from fastdecode.measure.op_list import Point

POINTS = (
    Point("linear", {}),
    Point("linear", {"batch": 8}),
    Point("linear", {"batch": 64}),
    Point("linear", {"weights": "int8"}),
    Point("linear", {"weights": "int4_64"}),
    Point("linear", {"weights": "int4_64", "batch": 64}),
    Point("attention", {}),
    Point("attention-paged", {"page size": 16}),
    Point("attention-paged", {"page size": 256}),
    Point("attention-prefill", {"tokens": 512}),
    Point("attention-paged", {"page size": 16, "tokens": 512}),
    Point("state-update", {}),
    Point("state-update", {"batch": 64}),
    Point("scan", {"tokens": 256}),
    Point("conv", {}),
    Point("norm", {"batch": 64}),
    Point("delta", {}),
    Point("delta-prefill", {"tokens": 256}),
    Point("sampling", {"batch": 64}),
    Point("route", {}),
    Point("experts", {}),
    Point("experts", {"batch": 32}),
)
