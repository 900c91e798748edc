"""From a checkpoint to a stock model: its weights, its adapter and its card, in a folder or on the Hub."""
