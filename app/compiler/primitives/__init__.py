"""The few operations that graphs are made of. Each states its type, meaning and loop body."""
