"""What runs in an engine's API process: admission of requests, and the heartbeat."""
