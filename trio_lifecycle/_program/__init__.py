"""Owning a process: its signals, its output, its exit status and the hard exit."""
