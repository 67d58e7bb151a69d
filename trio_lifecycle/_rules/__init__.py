"""Pure decisions, with no Trio and no I/O: what a service does next, who goes first, by when."""
