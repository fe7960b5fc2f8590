"""What a script may call: tools, their arguments, the gate, and how they are shown to a model."""
