"""Running tests, grading, rewards and batch evaluation."""
