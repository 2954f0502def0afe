"""Everything behind the API: services, workers, the runtime, the engines and the compiler."""
