"""One file for each algorithm, with only its own ideas, in names that a user could use."""
