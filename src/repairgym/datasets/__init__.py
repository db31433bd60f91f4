"""Reading and writing files: tasks, predictions, run folders and exports."""
