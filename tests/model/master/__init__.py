"""The master of `serve`, on the mock clock, with workers that act out scripts."""
