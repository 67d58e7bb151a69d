"""What users describe, and what they get back. Nothing here runs a service."""
