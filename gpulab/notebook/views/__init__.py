"""A widget for each kind of result. Text from the user's code is always escaped."""
