"""The load generator behind `tokentide bench`."""
