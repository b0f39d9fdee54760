"""Is this result right? Tensors go in, and a verdict comes out."""
