"""Process groups, and the best collectives that each backend has."""
