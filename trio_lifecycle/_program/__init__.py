"""Owning a process: its signals, its output, its exit status and the hard exit.

All of this reaches a lifecycle through the controller's public methods, or through `Remote`.
"""
