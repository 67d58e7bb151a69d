"""Random programs that do real work: numbered items, moved through channels and transactions."""
