"""The XLA fallback of each base op, for calls that no kernel supports (`kernels="portable"`)."""
