"""Agent frameworks. Each needs the extra of its name; `scripts` is what most of them share."""
