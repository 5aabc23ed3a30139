"""`dev --reload`: the operator runs in a child process, which is replaced when its files change."""
