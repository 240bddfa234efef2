"""Takes a model through the importer, the passes and the tuner to a plan."""
