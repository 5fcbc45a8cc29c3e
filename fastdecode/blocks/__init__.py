"""The maths of each kind of layer, shared by every family and device. Private."""
