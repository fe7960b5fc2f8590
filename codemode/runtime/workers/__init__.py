"""The processes that scripts run in, and the line to each."""
