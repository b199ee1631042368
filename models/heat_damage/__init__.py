"""Heat damage in maize: ultrasound traces, infrared texture and the inputs of a fusion model."""
