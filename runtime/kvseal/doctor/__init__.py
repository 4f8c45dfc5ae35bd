"""`kvseal doctor`: tries a node's GPU with the code that serves, and with no engine or model."""
