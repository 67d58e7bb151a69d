"""Running services: their places, runners and runs, the shutdown, nesting, and the controller."""
