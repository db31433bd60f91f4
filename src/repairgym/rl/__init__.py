"""The trainer. Start at `trainer`, which runs the steps of `grpo` or of a method in `offline`."""
