"""Takes one script to its `Result`. Start reading at `engine`, then `run`."""
