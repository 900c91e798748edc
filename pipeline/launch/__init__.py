"""Start the processes of a run, here or on SLURM, and end them together. Imports torch only where it is needed."""
