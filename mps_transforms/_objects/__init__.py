"""The user's Python objects, such as a policy: walking what they contain, copying them, and restoring them."""
