"""What runs inside the judge's sandboxes. It needs only the standard library."""
