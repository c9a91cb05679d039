"""What IREE gets wrong, ignores, or has changed between releases."""
