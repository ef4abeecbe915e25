"""Opens a checkpoint and restores its weights onto a mesh. `load.py` has the pipeline."""
