"""General utilities that depend on no model, checkpoint format or kernel."""
