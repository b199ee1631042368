"""Simulated devices, which share one physical model per station and speak Modbus to the real drivers."""
