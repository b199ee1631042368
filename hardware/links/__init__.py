"""Transports, the Modbus client, and the loop and process that service the drivers on a link."""
