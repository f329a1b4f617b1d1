"""Moving tensors, tensordicts and specs between the CPU and the device, and converting float64, which `mps` lacks."""
