"""State memory at fixed addresses, and the pool that keeps it between calls. Private."""
