"""Static state: buffers at fixed addresses, and the pool that keeps them between calls. Private."""
