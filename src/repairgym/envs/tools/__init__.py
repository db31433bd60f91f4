"""The built-in tools. Each is a typed function, just as a user's tool is."""
