"""Random programs that change while they run."""
