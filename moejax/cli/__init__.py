"""The `moejax` command. Results go to standard output, and diagnostics to standard error."""
