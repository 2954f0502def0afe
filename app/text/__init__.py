"""Text processing for models that take or generate tokens."""
