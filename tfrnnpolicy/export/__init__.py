"""From a network's step to files that serve it."""


def export_network(net, path, format, version):
    raise NotImplementedError
