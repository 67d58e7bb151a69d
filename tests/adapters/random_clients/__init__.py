"""Random clients against a real server: the app, the clients, and one case that joins them."""
