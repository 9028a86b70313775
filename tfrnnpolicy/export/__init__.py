"""From a network's step to files that serve it, and back to something that runs."""

from tfrnnpolicy.export.exporter import export_network

__all__ = ["export_network"]
