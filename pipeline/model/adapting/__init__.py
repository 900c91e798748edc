"""Change a loaded model: its vocabulary, its positions, and which weights are trained."""
