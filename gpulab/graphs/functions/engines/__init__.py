"""What runs a graph of functions."""
