"""What a format is, as frozen data."""
