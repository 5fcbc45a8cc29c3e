"""Our own int8 and int4 weights. Private."""
