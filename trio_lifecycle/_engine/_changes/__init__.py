"""The changes that can be asked of a running lifecycle: restart, reload, add, remove and sync."""
