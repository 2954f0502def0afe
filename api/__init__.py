"""Every way in: REST routes, the inference protocol, dashboard pages and the CLI."""
