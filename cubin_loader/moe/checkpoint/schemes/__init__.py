"""From quantization settings to the tensors that hold a weight: a file for each writer."""
