"""What the command line runs. The library imports nothing from here."""
