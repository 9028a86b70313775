"""A learner says what the loss is, a source says where batches come from, and `fit` joins them."""
