"""Agent frameworks. Each needs the extra of its name; `specs` and `journal` are what they share."""
