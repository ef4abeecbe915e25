"""LoRA adapters: adding, merging, the PEFT format, and identifying the base model."""
