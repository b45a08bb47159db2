"""Reads users' files, in any supported format, as chunks of rows."""
