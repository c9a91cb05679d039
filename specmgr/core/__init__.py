"""Records, errors, files and child processes, which every other package builds on."""
