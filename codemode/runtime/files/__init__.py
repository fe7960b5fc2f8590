"""What goes into a run and comes out of it as bytes: files, and standard input."""
