"""The steps of `tune`: plan the tasks, search them, confirm the winners, select rules and validate the spec."""
