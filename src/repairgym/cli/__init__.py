"""Argument parsing and display: each command is one public function call."""
