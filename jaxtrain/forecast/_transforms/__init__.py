"""What is done to the series around any network, one transform a file."""
