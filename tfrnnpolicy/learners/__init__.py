"""One file for each algorithm, over shared returns, losses, batches and a shared `fit`."""
