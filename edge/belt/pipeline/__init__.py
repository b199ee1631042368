"""The belt pipeline, which turns frames into verdicts and pulses without using a device."""
