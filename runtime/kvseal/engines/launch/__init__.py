"""Starting an engine: injection, the checks before and while it loads, and the self-test."""
