"""The reference, random layers, and the check for `qualify`."""
