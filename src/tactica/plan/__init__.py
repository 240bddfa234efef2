"""The typed data that the compiler writes and the runtime reads."""
