"""From a checkpoint to a running model: device, dtype, quantization, capacity and probes."""
