"""Train Hugging Face models on corpora made by `data_prep`. The public names are in `blocktrain`."""
