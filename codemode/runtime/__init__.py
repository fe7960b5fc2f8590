"""The worker pool, the line protocol and the run loop."""
