"""What the commands for models show and write: compositions, marked photographs and evaluation pages."""
