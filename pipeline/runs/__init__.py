"""The run folder: what a run has stored, its checkpoints, its history and its exports."""
