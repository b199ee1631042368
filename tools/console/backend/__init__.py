"""The console's code in the sorter process: live view, sensitivity and service tasks."""
