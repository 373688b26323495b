"""What computes values before and after the tensor map: quantized formats, and arithmetic."""
