"""One module for each command. It has a function of the same name, and a `Command` if it parses its own way."""
