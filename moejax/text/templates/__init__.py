"""The chat format that the Jinja template of a checkpoint defines."""
