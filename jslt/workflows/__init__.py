"""The command line, pictures and example problems."""
