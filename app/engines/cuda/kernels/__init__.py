"""The generators: each writes the candidates for one kind of kernel."""
