"""Fine-tuning: the `Task` that trains on labelled examples, with its settings and scores."""
