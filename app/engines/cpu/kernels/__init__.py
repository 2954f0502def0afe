"""One generator for each kind of kernel. All are written for any vector width."""
