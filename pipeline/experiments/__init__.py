"""Work on runs before and after their training: plans, sweeps and comparisons."""
