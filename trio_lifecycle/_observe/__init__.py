"""The record of what happened, and the ways to look at it."""
