"""The formats of weights, one to a file. Private. The ops import this package, so it imports none of them."""
