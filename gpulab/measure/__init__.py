"""Whether a call is right, how fast it is, what limits it, and what would be faster."""
