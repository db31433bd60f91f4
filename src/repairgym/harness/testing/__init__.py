"""Running a task's tests on given files, and comparing the runs before and after a fix."""
