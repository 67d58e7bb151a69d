"""Ready-made services that need nothing but Trio."""
