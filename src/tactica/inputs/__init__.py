"""Reads the inputs that users keep in files, for the commands and for calibration."""
