"""The project file, which names models and says how each is built, and the check of a whole project."""
