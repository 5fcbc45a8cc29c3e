"""Forward hooks and hidden states on the fast path. Private."""
