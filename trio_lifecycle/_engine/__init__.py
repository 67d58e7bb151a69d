"""Running services. Its classes need each other, so their annotations may go in circles."""
