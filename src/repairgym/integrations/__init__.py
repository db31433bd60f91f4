"""Tasks and episodes in the forms that other harnesses, agents and trainers take."""
