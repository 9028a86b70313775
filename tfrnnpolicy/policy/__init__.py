"""The public model, its variants, and one env's stateful caller."""
