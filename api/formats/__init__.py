"""Request and response bodies that carry tensors."""
