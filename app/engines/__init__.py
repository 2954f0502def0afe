"""The back ends that run nodes: native code on the CPU, and the host engine for the rest."""
