"""The ways to run a layer, one file each, and the choice among them."""
