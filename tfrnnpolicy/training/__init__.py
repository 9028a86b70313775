"""A learner says what the loss is, a source says where batches come from, and a trainer joins them."""
