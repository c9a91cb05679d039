"""One module or package for each command. Each returns its result and prints nothing."""
