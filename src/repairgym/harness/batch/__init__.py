"""The parts of batch evaluation: what to grade, grading it, keeping the results, and reporting on them."""
