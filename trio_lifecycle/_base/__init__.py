"""Small tools that know nothing of lifecycles: checking, calling and describing users' objects."""
