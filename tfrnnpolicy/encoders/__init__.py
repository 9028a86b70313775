"""From one step's observation to a vector of features."""
