"""The maths of each kind of layer, once, for every family and device. Private."""
