"""From a request and its tensors to a launch. Nothing here knows `Format` or `Quantized`."""
