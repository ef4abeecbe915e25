"""Fine-tuning: training data, losses, the training step and the training loop."""
