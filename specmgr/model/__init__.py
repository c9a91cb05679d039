"""Open a user's model, and read the inputs to call it with."""
