"""The implementation of the commands, apart from argument parsing and printing."""
