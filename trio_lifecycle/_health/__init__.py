"""Running checks, and adding up their results."""
