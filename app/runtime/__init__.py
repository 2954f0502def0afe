"""Loading and running plans: guards, slices, arenas and the compile cache."""
