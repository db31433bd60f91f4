"""Outside harnesses: running one in a sandbox, the gateway that answers it, and the record of its calls."""
