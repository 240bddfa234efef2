"""One module for each command. It has a function of the same name, and `register(app)` to add that."""
