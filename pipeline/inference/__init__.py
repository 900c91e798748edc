"""Use a trained model: evaluate it, score texts and predict labels."""
