"""From a scheduled step to work on the device, eager or in a CUDA graph."""
