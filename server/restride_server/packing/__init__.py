"""Plans where tensors lie in packed buffers, and the copies that take them there and back."""
