"""Camera drivers and recordings, behind one `Camera` interface."""
