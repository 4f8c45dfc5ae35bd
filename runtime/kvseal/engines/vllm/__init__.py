"""The integration for vLLM. Each engine core has a supervisor, and each worker a guard."""
