"""`seedline bench`: real-time measurements of whether this computer can run a line."""
