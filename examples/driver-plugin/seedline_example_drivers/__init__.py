"""Example camera and ejector drivers for Seedline."""
