"""Read, emit, link, check and upgrade tuning specs."""
