"""Activation tracing and interventions, for interpretability."""
