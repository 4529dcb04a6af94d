"""The format library."""
