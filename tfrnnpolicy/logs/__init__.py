"""From logged trajectories in any format to `Episodes`. `load.py` has the pipeline."""
